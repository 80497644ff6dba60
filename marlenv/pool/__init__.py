"""Internal: blocks of envs behind one interface, in this process, in workers or on Ray. Never imports torch."""
