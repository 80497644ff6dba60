"""The twins of the MPE tasks, one in each file."""
