"""Settings that a policy reads from another module of the user's."""

import torch

NETWORK = torch.nn.Linear(1, 1)
SHIFT = 0
