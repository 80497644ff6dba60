"""The twins of the three pokers, which PettingZoo takes from RLCard."""
