"""A Gymnasium env whose Tuple spaces have an entry for each agent."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from marlenv._errors import EnvDataError
from marlenv.data.options import Agent
from marlenv.data.values import brief
from marlenv.envs.other.adapter import SEQUENCES
from marlenv.envs.other.gym import GymAdapter


def count_entries(space: Any) -> int:
    """The length of a Tuple space or a list of spaces. It is 0 for anything else."""
    is_listed = isinstance(space, spaces.Tuple | tuple | list) and all(isinstance(one, spaces.Space) for one in space)
    return len(space) if is_listed else 0


def has_tuples(env: Any) -> bool:
    """Whether `env` has an action space and an observation space for each of some agents."""
    actions, observations = (count_entries(getattr(env, name, None)) for name in ("action_space", "observation_space"))
    return actions == observations > 0


class TupleAdapter(GymAdapter):
    """Entry `i` belongs to `agent_i`. The env gets the first legal action of an agent that has finished."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, {f"agent_{place}": place for place in range(len(env.action_space))})

    def _play(self, actions: Mapping[Agent, Any]) -> Any:
        return self._step_env(tuple([actions[one] if one in actions else self._idle(one) for one in self._keys]))

    def _by_agent(self, given: Any, name: str, otherwise: str = "") -> dict[Agent, Any]:
        agents = self.possible_agents
        if not (isinstance(given, SEQUENCES) or getattr(given, "ndim", 0) > 0) or len(given) != len(agents):
            raise EnvDataError(
                f"The env gave {brief(given)} as its {name}. Its action space had {len(agents)} entries when it was "
                f"built, so it must give a tuple, list or array with one for each of {len(agents)} agents{otherwise}."
            )
        return dict(zip(agents, given, strict=True))
