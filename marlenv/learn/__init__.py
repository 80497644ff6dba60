"""Internal: from rollouts to training data. The public names are imported from `marlenv`."""
