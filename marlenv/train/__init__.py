"""Internal: from batches to turns, episodes and ratings, and the leagues that play for them."""
