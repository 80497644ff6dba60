"""Internal: `PettingZooEnv` and `VectorEnv`, with their specs."""
