"""The twin of Go."""
