"""Internal: what marlenv does in kernels for an env that needs numba anyway. Each has a NumPy form."""
