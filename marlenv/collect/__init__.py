"""Internal: batches and whole episodes from an env."""
