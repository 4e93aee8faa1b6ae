"""The stored format, which docs/checkpoint-format.md describes."""
