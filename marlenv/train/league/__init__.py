"""Internal: leagues and tournaments."""
