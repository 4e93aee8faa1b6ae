"""Checkpoints, exports and whole state dicts. docs/checkpoint-format.md describes what is stored."""
