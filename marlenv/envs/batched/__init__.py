"""Internal: one `BatchedEnv` to and from many rows. Never imports torch."""
