"""The way past PettingZoo's three checking wrappers, which can take as long as the game that they check."""

from typing import Any

from gymnasium.spaces import Discrete
from pettingzoo.utils.wrappers import AssertOutOfBoundsWrapper, OrderEnforcingWrapper, TerminateIllegalWrapper

from marlenv.data.leaves import MASK
from marlenv.data.options import Agent
from marlenv.envs.pettingzoo.wrappers import is_unaltered, turn_state

_CHECKING = (AssertOutOfBoundsWrapper, OrderEnforcingWrapper, TerminateIllegalWrapper)


def skippable(env: Any) -> dict[type, Any]:
    """The checking wrappers that lie outside all other layers, by type, outermost first. A repeat is another layer."""
    found = {}
    while type(env) in _CHECKING and type(env) not in found and is_unaltered(env):
        found[type(env)], env = env, env.env
    return found


class Shortcut:
    """Stands for an AEC env, and calls the layer beneath its `skippable` wrappers wherever they would only do that.

    Any other move goes through them, so the penalty or the error is their own. What they remember is kept as they
    would keep it, so they can take over at any time.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._find_wrappers()

    def reset(self, seed: int | None, options: Any) -> None:
        """Reset the env, through all its wrappers."""
        self._env.reset(seed=seed, options=options)
        if list(map(len, self._attributes)) != self._sizes:
            self._find_wrappers()

    def step(self, action: Any) -> None:
        """Step the env."""
        if list(map(len, self._attributes)) != self._sizes:
            self._find_wrappers()
        try:
            is_passed_on = self._is_passed_on(action)
        except Exception:  # The wrappers meet the same fault, and say what it is.
            is_passed_on = False
        if not is_passed_on:
            self._env.step(action)
            return
        if self._order is not None:
            self._order["_has_updated"] = True
        if (legality := self._legality) is not None:
            legality["_prev_obs"] = legality["_prev_info"] = None
        self._inner.step(action)

    def observe(self, agent: Agent) -> Any:
        """What the env shows an agent."""
        observation = self._inner.observe(agent)
        if (legality := self._legality) is not None and agent == self._state.agent_selection:
            legality["_prev_obs"], legality["_prev_info"] = observation, self._state.infos.get(agent, {})
        return observation

    def _find_wrappers(self) -> None:
        """Decide what to skip. A method that is replaced later adds to a wrapper's attributes, and they are counted."""
        found = skippable(self._env)
        attributes = {kind: vars(wrapper) for kind, wrapper in found.items()}
        self._attributes = list(attributes.values())
        self._sizes = list(map(len, self._attributes))
        self._order = attributes.get(OrderEnforcingWrapper)
        self._legality = attributes.get(TerminateIllegalWrapper)
        self._checks_bounds = AssertOutOfBoundsWrapper in found
        self._inner = self._attributes[-1]["env"] if found else self._env
        self._state = turn_state(self._inner)

    def _is_passed_on(self, action: Any) -> bool:
        """Whether each wrapper would hand this action to the next layer, and ask nothing else of it."""
        state = self._state
        agent = state.agent_selection
        is_flagged = bool(state.terminations[agent] or state.truncations[agent])
        if not state.agents or is_flagged != (action is None):
            return False
        if self._checks_bounds and not is_flagged:
            space = self._inner.action_space(agent)
            if type(space) is Discrete and type(action) is int:  # Its own `contains` is slow.
                if not 0 <= action - int(space.start) < int(space.n):
                    return False
            elif not space.contains(action):
                return False
        if (legality := self._legality) is None:
            return True
        observation = legality["_prev_obs"]
        if observation is None or legality["_terminated"]:
            return False
        holder = observation if isinstance(observation, dict) else legality["_prev_info"]
        return MASK in holder and (is_flagged or bool(holder[MASK][action]))
