"""OpenSpiel's games as tasks, straight over `pyspiel`."""
