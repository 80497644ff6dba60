"""Internal: snapshots, and the format of all that is saved."""
