"""Internal: from batches of steps to what a loss needs: turns, advantages, sequences and episodes."""
