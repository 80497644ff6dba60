"""Internal: from a name, a path or a factory to something that can be built. Never imports torch."""
