import os

import torch

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
torch.set_num_threads(1)

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # The BenchMARL suite runs without it.
    pass
else:
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")
