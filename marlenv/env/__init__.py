"""Internal: where arrays become TensorDicts. The public names are imported from `marlenv`."""
