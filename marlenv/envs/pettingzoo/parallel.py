"""The sim of a Parallel env: a step is one joint step of its agents."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError
from marlenv.data.options import Agent, ByAgent
from marlenv.data.values import brief
from marlenv.envs.pettingzoo.sim import ALL, Sim, is_truncated
from marlenv.envs.pettingzoo.survey import require_dict, unpack_reset


class ParallelSim(Sim):
    """An agent is alive while it is in `env.agents` and neither of its flags is set.

    A live agent that gets no observation sits out the next step: no action is sent for it.
    """

    _sitting_out: Sequence[Agent] = ()

    def asked(self) -> list[Agent]:
        """The live agents that do not sit out."""
        sitting_out = set(self._sitting_out)
        return [agent for agent in self._live if agent not in sitting_out]

    def _start(self, seed: int | None, options: Any) -> None:
        observations, infos = unpack_reset(self.env.reset(seed=seed, options=options))
        self._update_live_agents(observations, {}, {})
        self._show(observations, infos)
        if self._live and len(self._sitting_out) == len(self._live):
            raise EnvDataError(
                f"Agent {self._sitting_out[0]!r} is in env.agents but got no observation from reset, and nor did "
                "any other. Key the observations by the ids in `agents`."
            )

    def _advance(self) -> None:
        actions = {agent: own.action() for agent, own in self._live.items()}
        for agent in self._sitting_out:
            del actions[agent]
        self._clear()
        result = self.env.step(actions)
        try:
            observations, rewards, terminations, truncations, infos = result
            if type(terminations) is not dict or type(truncations) is not dict:
                terminations, truncations = _by_agent(terminations), _by_agent(truncations)
            flagged = any(terminations.values()) or any(truncations.values())
        except (TypeError, ValueError, AttributeError):
            raise EnvDataError(
                f"The env's step returned {brief(result)}. It must return five dicts by agent: "
                "observations, rewards, terminations, truncations and infos, with one bool for each flag."
            ) from None
        if flagged or list(self.env.agents) != self._listed:
            self._update_live_agents(observations, terminations, truncations)
        self._pay(rewards)
        if self._is_cut():
            for own in list(self._live.values()):
                self._finish(own, truncated=True)
        self._show(observations, infos)

    def _update_live_agents(self, observations: ByAgent, terminations: ByAgent, truncations: ByAgent) -> None:
        """Find out who joined and who finished."""
        agents = list(self.env.agents)
        present = {}
        is_over = terminations.get(ALL) or truncations.get(ALL)
        for agent in agents:
            if is_over or terminations.get(agent) or truncations.get(agent):
                if (own := self._agent_rows.get(agent)) is not None and not (own.alive[0] or own.done[0]):
                    self._join(own)  # It finishes as it appears.
            # A finished agent that is listed but no longer observed has not come back.
            elif not (own := self._agent_row(agent)).gone or agent in observations:
                present[agent] = own
        for agent, own in list(self._live.items()):
            if agent not in present:
                self._finish(own, is_truncated(agent, terminations, truncations))
        self._live = {}
        for own in present.values():
            self._join(own)
        self._note_listed(agents)

    def _show(self, observations: ByAgent, infos: ByAgent | None) -> None:
        infos = infos or {}
        self._show_env(infos)
        observations = require_dict(observations, "observations")
        sitting_out: list[Agent] = []
        self._sitting_out = sitting_out
        for agent, own in self._live.items():
            observation, info = observations.get(agent), infos.get(agent)
            own.show(observation, info)
            if observation is None:
                own.hide()
                sitting_out.append(agent)
            else:
                own.acts[0] = own.show_legal(observation, info)
        for own in self._finished:
            self._show_finished(own, observations.get(own.agent), infos.get(own.agent))


def _by_agent(flags: Any) -> Any:
    """Flags as a dict, where the env gave one bool for all its agents."""
    return {ALL: flags} if isinstance(flags, bool | np.bool_) else flags
