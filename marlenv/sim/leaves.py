"""The name by which specs pickled with version 0.1 know `Leaf`."""

from marlenv.layout.leaves import Leaf

__all__ = ["Leaf"]
