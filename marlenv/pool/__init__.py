"""Internal: many sims behind one interface, in this process or in workers. Never imports torch."""
