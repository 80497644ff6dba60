"""Internal: envs of other multi-agent APIs, as Parallel envs."""
