"""Internal: one PettingZoo env to and from rows of NumPy arrays. Never imports torch."""
