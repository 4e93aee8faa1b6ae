"""A unit's life: built from a module, gathered for forward and backward, and reduced."""
