"""Internal: what both kinds of block do, and what they save. Never imports torch."""
