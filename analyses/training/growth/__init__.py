"""Training V, and a controller, so that a sublevel set is a large region of attraction."""
