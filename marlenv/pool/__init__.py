"""Internal: one env or many behind one `Pool`, in this process, in workers or on Ray. Never imports torch."""
