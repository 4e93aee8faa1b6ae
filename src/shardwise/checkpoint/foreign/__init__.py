"""Convert other libraries' checkpoints, in one process and a tensor at a time."""
