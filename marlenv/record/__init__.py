"""Internal: recording steps as they are played."""
