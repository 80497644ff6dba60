"""The sim of a turn-based env: a step is one move, and the retirements that follow it."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError
from marlenv._warnings import Warner
from marlenv.data.layout import Layout
from marlenv.data.leaves import Array
from marlenv.data.options import Agent
from marlenv.data.values import as_array, is_nonzero
from marlenv.envs.pettingzoo.agent import AgentRow
from marlenv.envs.pettingzoo.last import LastView, has_own_last
from marlenv.envs.pettingzoo.shortcut import Shortcut, skippable
from marlenv.envs.pettingzoo.sim import ALL, Sim, is_truncated
from marlenv.envs.pettingzoo.wrappers import is_parallel, layers, turn_state

_DISAGREEMENT = "rewards disagree"
_ONLY_ON_TURN = "If an agent has a view only on its own turn, pass observe='acting'."


class AECSim(Sim):
    """An agent is alive from when it enters `env.agents` until it retires with `step(None)`.

    Each move pays what `env.rewards` holds. PettingZoo's own loop pays what `last()` holds
    instead, so the two are reconciled whenever an agent is selected.
    """

    def __init__(self, env: Any, layout: Layout, row: Array, warner: Warner) -> None:
        super().__init__(env, layout, row, warner)
        self._view = LastView(env, pays_in_last=layout.env_spec.pays_in_last) if has_own_last(env) else None
        self._game: Any = self._view or (Shortcut(env) if skippable(env) else env)
        self._state = self._view or turn_state(env)
        self._observe_all = layout.options.observe == "all"
        self._mover: AgentRow  # Whose turn it is.
        self._were_listed: set[Agent] = set()  # At the last `_update_live_agents`.
        self._reset_rewards: dict[Agent, Any] = {}  # What the reset paid, which goes into the first step.

    def asked(self) -> list[Agent]:
        """The agent whose turn it is."""
        return [self._mover.agent] if self._live else []

    def _start(self, seed: int | None, options: Any) -> None:
        self._game.reset(seed=seed, options=options)
        self._reset_rewards = _copied(getattr(self._state, "_cumulative_rewards", {}))
        self._update_live_agents()
        self._settle()

    def _advance(self) -> None:
        mover, state = self._mover, self._state
        action = mover.action()
        for own in self._finished:
            own.paid = 0.0
        self._clear()
        if self._steps == 1:
            self._pay(self._reset_rewards)
        if not self._observe_all:
            mover.hide()
        mover.paid = 0.0
        stale = None
        if len(self._live) == len(self._agent_rows):
            self._game.step(action)
        else:
            stale = self._move_with_late_rewards(action)
        if list(state.agents) != self._listed:
            self._update_live_agents()
        self._pay({one: paid for one, paid in state.rewards.items() if one not in stale} if stale else state.rewards)
        self._settle()

    def _move_with_late_rewards(self, action: Any) -> set[Agent]:
        """Make a move. Returns the finished agents whose entry in `rewards` is left over from an earlier one."""
        if entered := self._late_rewards():
            return _left_unwritten(self.env, entered, lambda: self._game.step(action))
        self._game.step(action)
        return set()

    def _late_rewards(self) -> dict[Agent, Any]:
        """What `rewards` holds for the agents that finished on an earlier step."""
        rewards = self._state.rewards
        late = {}
        for agent, own in self._agent_rows.items():
            if own.gone and agent in rewards and is_nonzero(rewards[agent]):
                late[agent] = rewards[agent]
        return _copied(late) if late else late

    def _retire_selected(self) -> None:
        """Call `step(None)`, and pay what that changes for the agents that finished earlier."""
        if len(self._live) + len(self._finished) == len(self._agent_rows):
            self._game.step(None)
            return
        before = self._late_rewards()
        self._game.step(None)
        for agent, paid in self._late_rewards().items():
            if not np.array_equal(paid, before.get(agent, 0)):
                self._pay({agent: paid})

    def _settle(self) -> None:
        """Retire agents until one can move, and show those that are left."""
        state = self._state
        agent = state.agent_selection if self._live else None
        mover = self._live.get(agent)
        if mover is not None and not (state.terminations.get(agent) or state.truncations.get(agent)):
            self._reconcile_reward(mover)  # As on most steps, nobody has to retire.
        elif (mover := self._retire()) is None:
            return
        self._mover = mover
        infos = state.infos or {}
        self._show_env(infos)
        is_over = state.terminations.get(ALL) or state.truncations.get(ALL)
        if is_over or self._is_cut():
            self._cut(by_env=bool(is_over))
            return
        for agent, own in self._live.items():
            if own is not mover:
                observation = self._observe(agent) if self._observe_all else None
                try:
                    own.show(observation, infos.get(agent))
                except EnvDataError as error:
                    if self._view is None:
                        raise
                    raise EnvDataError(f"{error} It was waiting, so last() was not asked. {_ONLY_ON_TURN}") from None
        # The mover comes last: wrappers keep its observation, which may lie in a shared buffer.
        observation, info = self._observe(mover.agent), infos.get(mover.agent)
        mover.show(observation, info)
        mover.acts[0] = mover.show_legal(observation, info)

    def _cut(self, *, by_env: bool) -> None:
        """Finish the live agents where they stand, by our limits or by the env's flag for them all."""
        if self._view is not None:
            self._view.ask_waiting(observe=self._observe_all)
        for agent, own in list(self._live.items()):
            if self._view is not None:
                self._reconcile_reward(own, expected=True)
            truncated = not by_env or self._is_truncated(agent)
            self._finish_one(own, truncated, observe=self._observe_all or own is self._mover)

    def _retire(self) -> AgentRow | None:
        """Give `step(None)` to each flagged agent that is selected. Returns who moves next."""
        state, idle_turns = self._state, 0
        while self._live:
            agent = state.agent_selection
            own = self._live.get(agent) or self._agent_row(agent)
            if not self._is_flagged(agent) and (own.alive[0] or agent in state.agents):
                if not own.alive[0]:
                    self._join(own)
                self._reconcile_reward(own)
                return own
            if all(map(self._is_flagged, self._live)):
                self._finish_all()
                if self._live:
                    continue
                return None
            if own.alive[0]:
                self._reconcile_reward(own)
                self._finish_one(own, self._is_truncated(agent), observe=True)
            elif (idle_turns := idle_turns + 1) > len(self._agent_rows) or agent not in state.agents:
                raise EnvDataError(
                    f"The env keeps selecting {agent!r}, which has finished, while {list(self._live)} wait. "
                    "Its step must answer a finished agent with `self._was_dead_step(action)`."
                )
            self._retire_selected()
            self._update_live_agents()
            if any(map(is_nonzero, state.rewards.values())):  # Either new, or left over from the move.
                for other in self._live.values():
                    self._reconcile_reward(other, expected=True)
        self._show_env(state.infos or {})
        return None

    def _finish_all(self) -> None:
        """Finish the agents that remain, all flagged, and give each the `step(None)` it is owed."""
        state = self._state
        self._show_env(state.infos or {})
        waiting, last_rewards = dict(self._live), _copied(state.rewards)
        for agent, own in waiting.items():
            self._reconcile_reward(own)
            self._finish_one(
                own, self._is_truncated(agent), observe=self._observe_all or agent == state.agent_selection
            )
        first, in_order = True, True
        while state.agents and (retiring := waiting.pop(state.agent_selection, None)):
            if not first and (in_order or not self._observe_all):
                self._observe_finished(retiring)
            self._retire_selected()
            # An env that keeps a retired agent may have taken the None for a move. Trust it no further.
            first, in_order = False, in_order and retiring.agent not in state.agents
            if in_order and _pays_anew(state.rewards, last_rewards):
                for own in waiting.values():
                    self._reconcile_reward(own, expected=True)
        self._join_newcomers()

    def _join_newcomers(self) -> None:
        """Take in the agents that the retirements brought in, as when a wrapper starts its next game."""
        state = self._state
        for agent in state.agents:
            if agent in state.terminations and not self._is_flagged(agent):
                own = self._agent_row(agent)
                if own in self._finished:
                    self._finished.remove(own)
                own.hide()
                own.allow_all()
                self._join(own)
                own.paid = 0.0
                self._reconcile_reward(own, expected=True)

    def _observe_finished(self, own: AgentRow) -> None:
        """Show a finished agent as `last()` does on its retiring turn. Wrappers may update it only then."""
        if self._view is not None:
            own.finish(self._is_truncated(own.agent))
            own.allow_all()
        self._show_finished(own, self._observe(own.agent), (self._state.infos or {}).get(own.agent))
        if self._view is not None:
            self._reconcile_reward(own)
        elif self._unpaid(own) is not None:
            self._warner.warn(
                _DISAGREEMENT,
                f"For {own.agent!r}, last() counts the final move's reward again after each retirement. "
                "The data counts it once. A dead step must clear `rewards`, as `_was_dead_step` does.",
            )

    def _finish_one(self, own: AgentRow, truncated: bool, *, observe: bool) -> None:
        self._finish(own, truncated)
        observation = self._observe(own.agent) if observe else None
        self._show_finished(own, observation, (self._state.infos or {}).get(own.agent))

    def _finish_removed(self, own: AgentRow) -> None:
        """Finish an agent that the env removed without a retiring turn. If flagged, it may still have a view."""
        observation = None
        if self._observe_all and self._is_flagged(own.agent):
            with contextlib.suppress(Exception):
                observation = self._game.observe(own.agent)
        self._finish(own, self._is_truncated(own.agent))
        self._show_finished(own, observation, (self._state.infos or {}).get(own.agent))

    def _update_live_agents(self) -> None:
        """Find out who joined, and who left without retiring."""
        agents = list(self._state.agents)
        listed = set(agents)
        for agent in [agent for agent in self._live if agent not in listed]:
            self._finish_removed(self._live[agent])
        for agent in agents:
            if agent not in self._live:
                own = self._agent_row(agent)
                # A finished agent that the env never removed is back only once its flags are cleared.
                if not own.done[0] or (own.gone and not (agent in self._were_listed and self._is_flagged(agent))):
                    if own.gone and self._starts_afresh(agent):
                        own.paid = 0.0
                    self._join(own)
        self._were_listed = listed
        self._note_listed(agents)

    def _starts_afresh(self, agent: Agent) -> bool:
        """Whether `last()` holds nothing of what an agent that comes back was paid while it was out."""
        now = self._state.rewards.get(agent, 0)
        return np.array_equal(getattr(self._state, "_cumulative_rewards", {}).get(agent, now), now)

    def _is_flagged(self, agent: Agent) -> bool:
        return bool(self._state.terminations.get(agent) or self._state.truncations.get(agent))

    def _is_truncated(self, agent: Agent) -> bool:
        return is_truncated(agent, self._state.terminations, self._state.truncations)

    def _unpaid(self, own: AgentRow) -> Any:
        """What `last()` would give an agent beyond what it has been paid since its last turn, or None."""
        if not self._steps:
            return None
        owed = getattr(self._state, "_cumulative_rewards", {}).get(own.agent, own.paid)
        if own.has_vector:
            owed = own.as_reward(owed)
            agrees = np.isclose(owed, own.paid, rtol=1e-5, atol=1e-6) | np.isnan(own.paid)
            return None if agrees.all() else np.where(agrees, 0, owed - own.paid)
        if type(owed) is not float and type(owed) is not int:
            owed = own.as_reward(owed)
        if owed == own.paid or math.isnan(own.paid) or math.isclose(owed, own.paid, rel_tol=1e-5, abs_tol=1e-6):
            return None
        return float(owed - own.paid)

    def _reconcile_reward(self, own: AgentRow, *, expected: bool = False) -> None:
        """Pay what is unpaid. Unless that was `expected`, it is a fault of the env."""
        if (unpaid := self._unpaid(own)) is not None:
            if not expected:
                self._warner.warn(
                    _DISAGREEMENT,
                    f"For {own.agent!r}, last() gives the reward {_shown(own.paid + unpaid)}, but `rewards` add up to "
                    f"{_shown(own.paid)} since its last turn. The data follows last(). In each step, set the mover's "
                    "`_cumulative_rewards` to 0, call `_clear_rewards()`, set `rewards`, then `_accumulate_rewards()`.",
                )
            own.reward[0] += unpaid
            own.paid += unpaid

    def _observe(self, agent: Agent) -> Any:
        try:
            observation = self._game.observe(agent)
        except Exception as error:
            if agent == self._state.agent_selection:
                raise
            raise EnvDataError(f"observe({agent!r}) raised {error!r} out of turn. {_ONLY_ON_TURN}") from error
        if observation is None and self._agent_rows[agent].alive[0]:
            on_turn = agent == self._state.agent_selection
            raise EnvDataError(
                f"observe({agent!r}) returned None. {'It must return the observation.' if on_turn else _ONLY_ON_TURN}"
            )
        return observation


def _copied(rewards: Mapping[Agent, Any]) -> dict[Agent, Any]:
    """Rewards as they are now. An env may add to a vector in place."""
    return {agent: paid.copy() if type(paid) is np.ndarray else paid for agent, paid in rewards.items()}


def _pays_anew(rewards: Mapping[Agent, Any], before: Mapping[Agent, Any]) -> bool:
    paying = (agent for agent, paid in rewards.items() if is_nonzero(paid) and paid is not before.get(agent))
    return any(not np.array_equal(rewards[agent], before.get(agent, 0)) for agent in paying)


def _shown(reward: Any) -> str:
    return ", ".join(f"{number:g}" for number in np.ravel(reward))


def _left_unwritten(env: Any, agents: Collection[Agent], move: Callable[[], None]) -> set[Agent]:
    """Make a move, and return those of `agents` whose reward it did not write.

    An env may pay the same amount twice running, so values cannot tell. For the length of the move, each entry is
    an equal object of our own, which is still there afterwards only if the env wrote nothing.
    """
    turn_based = itertools.takewhile(lambda layer: not is_parallel(layer), layers(env))
    holder = [env, *(layer for layer in turn_based if "rewards" in getattr(layer, "__dict__", ()))][-1]
    before = {agent: holder.rewards[agent] for agent in agents if is_nonzero(holder.rewards.get(agent))}
    marks = {agent: (as_array(paid) + 0.0)[()] for agent, paid in before.items()}
    holder.rewards.update(marks)
    move()
    unwritten = {
        agent
        for agent, mark in marks.items()
        if holder.rewards.get(agent) is mark and np.array_equal(mark, as_array(before[agent]), equal_nan=True)
    }
    holder.rewards.update({agent: before[agent] for agent in unwritten})
    return unwritten
