"""Internal: seeds, a random stream for each env, and random actions. Never imports torch."""
