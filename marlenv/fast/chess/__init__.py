"""The twin of chess."""
