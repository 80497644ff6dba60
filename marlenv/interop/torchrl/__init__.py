"""marlenv envs as real `torchrl.envs.EnvBase`s, and drop-ins for TorchRL's PettingZoo classes."""

from marlenv._errors import MissingPackageError

try:
    import torchrl  # noqa: F401
except ImportError as error:
    raise MissingPackageError.of("marlenv.interop.torchrl", error, "torchrl") from error

from marlenv.interop.torchrl._drop_in import PettingZooEnv, PettingZooWrapper
from marlenv.interop.torchrl._env import to_torchrl
from marlenv.interop.torchrl._random import LegalRandomPolicy

__all__ = ["LegalRandomPolicy", "PettingZooEnv", "PettingZooWrapper", "to_torchrl"]
