"""An AEC env whose `last()` is its own, as PettingZoo's loop sees it."""

import copy
from typing import Any

from marlenv._errors import EnvDataError
from marlenv.data.options import Agent
from marlenv.data.values import brief
from marlenv.envs.pettingzoo.wrappers import is_pettingzoos, owner


def has_own_last(env: Any) -> bool:
    """Whether `env.last()` is other than PettingZoo's, which only reads `observe` and the env's dicts.

    PettingZoo's wrappers never call the `last()` of what they wrap, so only the outermost one counts.
    """
    last = getattr(env, "last", None)
    return last is not None and not is_pettingzoos(last)


def ask_last(env: Any, *, observe: bool = True) -> tuple[Any, Any, Any, Any, Any]:
    """The five things that `env.last()` gives."""
    result = env.last() if observe else env.last(observe=False)
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise EnvDataError(
            f"The env's last() returned {brief(result)}. "
            "It must return (observation, reward, terminated, truncated, info)."
        )
    return tuple(result)


class LastView:
    """Stands for an env, with what `last()` says of the selected agent in place of what the env holds.

    `last()` is called once a turn, as in PettingZoo's loop, since a wrapper may keep statistics there.
    With `pays_in_last`, the env's `rewards` are not what agents get, and each is paid as it is selected.
    """

    def __init__(self, env: Any, *, pays_in_last: bool) -> None:
        self._env = env
        self._pays_in_last = pays_in_last
        self._cumulative_rewards: dict[Agent, Any] = {}
        self._own_flags: dict[Agent, tuple[Any, Any]] = {}  # Set by `last()`, and unknown to the env.

    def reset(self, seed: int | None, options: Any) -> None:
        """Reset the env."""
        self._env.reset(seed=seed, options=options)
        self._own_flags = {}
        self._refresh()
        if not self._pays_in_last:  # What the reset paid the others.
            self._cumulative_rewards = {**getattr(self._env, "_cumulative_rewards", {}), **self._cumulative_rewards}

    def step(self, action: Any) -> None:
        """Step the env."""
        self._env.step(action)
        self._refresh()

    def observe(self, agent: Agent) -> Any:
        """What `last()` showed the agent on this turn, or else what the env does."""
        return self._observations[agent] if agent in self._observations else self._env.observe(agent)

    def ask_waiting(self, *, observe: bool) -> None:
        """Give each waiting agent the `last()` that it would never get, since the episode is being cut."""
        selector = owner(self._env, "agent_selection")
        if isinstance(getattr(type(selector), "agent_selection", None), property):
            return
        try:
            for agent in self.agents:
                if agent != self.agent_selection:
                    selector.agent_selection = agent
                    self._ask(agent, observe=observe)
        finally:
            selector.agent_selection = self.agent_selection

    def _refresh(self) -> None:
        env = self._env
        self.agents, self.agent_selection = list(env.agents), env.agent_selection
        self.terminations, self.truncations = dict(env.terminations), dict(env.truncations)
        self.infos = dict(env.infos or {})
        self.rewards = {} if self._pays_in_last else env.rewards
        self._cumulative_rewards = {}
        self._observations: dict[Agent, Any] = {}
        self._own_flags = {agent: flags for agent, flags in self._own_flags.items() if agent in self.agents}
        for agent, flags in self._own_flags.items():
            self.terminations[agent], self.truncations[agent] = flags
        if self.agent_selection in self.agents:
            self._ask(self.agent_selection, observe=True)

    def _ask(self, agent: Agent, *, observe: bool) -> None:
        observation, reward, terminated, truncated, self.infos[agent] = ask_last(self._env, observe=observe)
        if (terminated or truncated) and not (self.terminations.get(agent) or self.truncations.get(agent)):
            self._own_flags[agent] = terminated, truncated
        self.terminations[agent], self.truncations[agent] = terminated, truncated
        self._observations[agent] = copy.deepcopy(observation)  # Observing the others may reuse its memory.
        self._cumulative_rewards[agent] = reward
        if self._pays_in_last:
            self.rewards[agent] = reward
