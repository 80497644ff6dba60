"""Twins: stock tasks written again, to give the same data sooner. Ask for one as `"fast/<task>"`.

The module of a twin has an `env` if it is turn-based, or a `parallel_env` if it is not.
"""
