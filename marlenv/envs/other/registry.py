"""Names such as `"gym/lbforaging:Foraging-8x8-2p-2f-v3"`, which are ids of Gymnasium's registry."""

import importlib
from dataclasses import dataclass
from typing import Any

import gymnasium

from marlenv._errors import ArgumentError, MissingPackageError

PREFIX = "gym/"


def is_gym_name(task: str) -> bool:
    """Whether `task` is such a name, and not the path of a file in a folder called gym."""
    return task.strip().startswith(PREFIX) and not task.rpartition(":")[0].endswith(".py")


@dataclass(frozen=True)
class GymFactory:
    """Makes the env with an id.

    Attributes:
        module: What to import first, if anything.
        spec: What this process has registered under the id, which a worker may not have.
    """

    module: str
    spec: Any

    @classmethod
    def named(cls, task: str) -> "GymFactory":
        """The factory for `"gym/id"` or `"gym/module:id"`, where importing the module registers the id."""
        env_id = task.strip().removeprefix(PREFIX)
        module, _, name = env_id.rpartition(":")
        if module.startswith("."):
            raise ArgumentError(f"No task {task!r}. Give the module by its full name, as in 'gym/my_pkg:{name}'.")
        try:
            if module:
                importlib.import_module(module)
            return cls(module, gymnasium.spec(_with_version(name)))
        except ModuleNotFoundError as error:
            raise MissingPackageError(
                f"Task {task!r} cannot be imported: {error}. Install that module or add it to PYTHONPATH."
            ) from error
        except gymnasium.error.Error as error:
            advice = "" if module else f" Name the module that registers it, as in 'gym/my_pkg:{name}'."
            raise ArgumentError(f"No task {task!r}. Gymnasium says: {error}{advice}") from None

    def __call__(self, **kwargs: Any) -> Any:
        """Make the env without Gymnasium's checker, which takes a reward for each agent for a mistake."""
        if self.module:
            importlib.import_module(self.module)
        return gymnasium.make(self.spec, **{"disable_env_checker": True} | kwargs)


def _with_version(name: str) -> str:
    """As `gymnasium.make` does, take the latest version where `name` has none."""
    namespace, stem, version = gymnasium.envs.registration.parse_env_id(name)
    if version is None:
        version = gymnasium.envs.registration.find_highest_version(namespace, stem)
    return gymnasium.envs.registration.get_env_id(namespace, stem, version)
