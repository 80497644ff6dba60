"""`after_death`: what becomes of a reward that an agent is paid after it has finished."""

from typing import Literal

import numpy as np
from torch import Tensor

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Array, Key
from marlenv.data.tensors import Tensors
from marlenv.train.flags import any_of
from marlenv.train.steps import GroupSteps

AfterDeath = Literal["ignore", "credit"] | None

_PAID = ("paid when finished",)


def require_choice(after_death: AfterDeath) -> AfterDeath:
    """Refuse a value that is none of the choices."""
    if after_death is not None and not (isinstance(after_death, str) and after_death in ("ignore", "credit")):
        raise ArgumentError(f"after_death must be None, 'ignore' or 'credit', not {after_death!r}.")
    return after_death


def turn_endings(agents: GroupSteps, after_death: AfterDeath) -> tuple[Tensor, Tensor]:
    """The steps after which an agent's turn is done, and those after which it is terminated.

    A reward between such a step and the agent's next turn belongs to no turn. So to credit the dead, a termination is
    put off until the episode ends or the agent comes back. A truncation is not, since a value stands for what follows.
    """
    done, terminated = agents.endings()
    if after_death == "credit":
        comes_back = agents.already("terminated") & ~terminated
        return (done & ~terminated) | agents.flag("next", "done") | comes_back, terminated | comes_back
    return done, terminated


def ask_for_late_rewards(agents: GroupSteps, after_death: AfterDeath) -> Tensors:
    """What `refuse_late_rewards` needs on the CPU. It can travel with the order, so a device is waited for once."""
    if after_death is not None:
        return {}
    finished = agents.already("done")
    if finished.is_cpu and not any_of(finished):
        return {}
    return {_PAID: any_of(agents.of_learner(finished & any_of(agents.rewards() != 0, 3)), 0)}


def refuse_late_rewards(agents: GroupSteps, answers: dict[Key, Array]) -> None:
    """Refuse a reward for a finished agent, if no choice was made about those."""
    if _PAID in answers and answers[_PAID].any():
        step, agent = np.argwhere(answers[_PAID])[0]
        raise ArgumentError(
            f"Agent {agent} of group {agents.name!r} is paid on step {step} of the batch, after it has finished. Pass "
            "after_death='credit' to add such rewards to a terminated agent's last turn, or after_death='ignore' to "
            "leave them out. For a reward that a team shares, there is also gae(..., team=True)."
        )
