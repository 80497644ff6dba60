"""What the batched twins have in common."""

from typing import NoReturn

from marlenv._errors import EnvAttributeError
from marlenv.data.leaves import Array
from marlenv.envs.batched.env import BatchedEnv
from marlenv.envs.tasks.twins import TWINS


class Twin(BatchedEnv):
    """A batched env that stands in for the stock task that `TWINS` lists its module under."""

    def render(self, ids: Array) -> NoReturn:
        """Refuse, and name the task that can be drawn."""
        raise EnvAttributeError(f"A twin draws nothing. Use the plain task {self._plain_task()!r} with render_mode=.")

    def _plain_task(self) -> str:
        modules = {kind.__module__ for kind in type(self).__mro__}
        return next(task for task, module in TWINS.items() if module in modules)
