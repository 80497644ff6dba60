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


def pytest_ignore_collect(collection_path, config):
    """In the venv of a marker, import only the files that use it, since the others may need what that venv lacks."""
    name = config.option.markexpr
    if name in ("gym", "rllib", "benchmarl", "oldest", "atari") and collection_path.suffix == ".py":
        return f"pytest.mark.{name}" not in collection_path.read_text() or None
    return None
