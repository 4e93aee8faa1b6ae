"""The control plane: how ranks agree on collectives, and notice when they cannot."""
