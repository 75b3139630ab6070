"""GPUs, their memory, and the order of their work."""
