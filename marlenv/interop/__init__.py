"""Adapters for other libraries: `torchrl`, `gymnasium` and `benchmarl`."""
