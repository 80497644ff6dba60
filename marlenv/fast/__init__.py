"""Twins: stock tasks written again, to give the same data sooner. Ask for one as `"fast/<task>"`."""
