"""The largest sublevel set of V that is proved to be a region of attraction."""
