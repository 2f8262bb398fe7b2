"""Whether this machine, and a model on it, will work."""
