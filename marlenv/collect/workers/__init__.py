"""Internal: playing whole batches in the workers, each with a copy of the policy."""
