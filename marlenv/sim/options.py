"""The name by which pickles of version 0.1 know `MarlGroupMapType`."""

from marlenv.layout.options import MarlGroupMapType

__all__ = ["MarlGroupMapType"]
