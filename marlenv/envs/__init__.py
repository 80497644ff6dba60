"""Internal: one game to and from its rows. Never imports torch."""
