"""Small policies whose actions can be worked out on paper."""

import torch


def counting(group):
    """A recurrent policy for one group: it counts its calls, and plays the count."""
    count = group.get("count", torch.zeros(group.batch_size, dtype=torch.int64))
    group["next", "count"], group["action"] = count + 1, count % 3
    return group
