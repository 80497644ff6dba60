"""Internal: calling policies, and the loop that plays them."""
