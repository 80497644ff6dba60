"""Internal: the keys, shapes, specs, tensors and random streams that all the rest is made of."""
