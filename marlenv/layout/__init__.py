"""Internal: from spaces to the key, shape, dtype, role and place of every array. Never imports torch."""
