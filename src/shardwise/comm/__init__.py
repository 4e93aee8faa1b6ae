"""How ranks talk: the control plane that agrees and names faults, and the data plane that moves tensors."""
