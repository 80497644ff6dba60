"""Internal: the envs that users call, and playing policies, recording and saving in them."""
