"""Internal: the `marlenv` command."""
