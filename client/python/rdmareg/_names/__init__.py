"""Named buffers, and the models that lie in them."""
