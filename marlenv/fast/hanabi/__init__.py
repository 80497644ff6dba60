"""The twin of Hanabi."""
