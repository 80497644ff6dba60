"""Internal: the boundary between a pool's arrays and tensors."""
