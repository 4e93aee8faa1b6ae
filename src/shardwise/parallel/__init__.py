"""Expert and sequence parallelism: layers that several ranks run together."""
