"""A sim steps one env and writes its frames. This is the part that is the same in both of PettingZoo's APIs."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError
from marlenv._warnings import Warner
from marlenv.data.accessors import Writer, make_writer
from marlenv.data.layout import FLAGS, Layout
from marlenv.data.leaves import Array, under
from marlenv.data.options import Agent
from marlenv.data.values import Misfit, as_array, brief, is_nonzero
from marlenv.envs.block import own_copy
from marlenv.envs.pettingzoo.agent import AgentRow
from marlenv.envs.pettingzoo.infos import Found, InfoWriter, OtherInfoWriter
from marlenv.envs.pettingzoo.survey import note_large_seed, outline, require_dict

ALL = "__all__"
"""The key under which some envs flag every agent at once."""

# A sim looks for changes in the action spaces on this many of its first steps, and as each episode starts.
_WATCHED_STEPS = 64


MAX_ACTION_BYTES = 16 << 20
"""An episode's actions stop being logged when they take more than this."""


@dataclass(slots=True)
class EpisodeLog:
    """What it takes to play an episode again.

    Attributes:
        settings: The `set_attr` values by the step that they came before. Those in force at the reset are at -1.
        is_begun: The env was reset with those.
        actions: Those of each step, leaf after leaf and one-hot ones as indices. None if they are not logged.
        asked: The agents that were sent those, with a None after each step's.
        steps: How many steps were logged.
    """

    settings: dict[int, Any] = field(default_factory=lambda: {-1: {}})
    is_begun: bool = False
    seed: int | None = None
    options: Any = None
    actions: bytearray | None = None
    asked: list[Agent | None] = field(default_factory=list)
    steps: int = 0

    def note_setting(self, name: str, value: Any) -> None:
        """Log that an attribute was set before the next step. Nobody may change `value` afterwards."""
        values = self.settings.setdefault(self.steps, {})
        values.pop(name, None)
        values[name] = value

    def latest_settings(self) -> Mapping[str, Any]:
        """The `set_attr` values in force now, in the order in which they were last set."""
        latest: dict[str, Any] = {}
        for values in self.settings.values():
            for name, value in values.items():
                latest.pop(name, None)
                latest[name] = value
        return latest


class Sim(ABC):
    """Steps one env on the actions in its row, and writes the frame that follows over the row.

    Attributes:
        log: That of the episode in progress. Only an episode with a seed has its actions logged.
        actions: Each action leaf in the row, and whether it is one-hot.
    """

    def __init__(self, env: Any, layout: Layout, row: Array, warner: Warner) -> None:
        self.env, self.layout, self.log = env, layout, EpisodeLog()
        self.actions = [
            (layout.view(key, row, layout.offsets[key]), leaf.kind == "one_hot") for key, leaf in layout.actions.items()
        ]
        self._options = options = layout.options
        self._warner = warner
        self._row, self._frame = row, row[: layout.frame_size]
        self._blank = layout.blank
        self._passing = row[: len(layout.blank)].data

        views = layout.views(row)
        self._is_init, self._done, self._terminated, self._truncated = (
            views[(name,)].data for name in ("is_init", *FLAGS)
        )
        self._others = OtherInfoWriter()
        self._agent_rows: dict[Agent, AgentRow] = {}
        for group, group_views in layout.by_group(views).items():
            for index, agent in enumerate(layout.groups[group]):
                self._agent_rows[agent] = AgentRow(layout, group, index, group_views, self._others)
        self._agents = frozenset(self._agent_rows)
        state_space = layout.env_spec.state_space
        self._write_state = None if state_space is None else make_writer(state_space, under(views, "state"))
        self._write_info: Writer | None = None
        if options.info_spaces is not False:
            write_other = functools.partial(self._others.write, None)
            self._write_info = InfoWriter(layout.root_info_slots, views, write_other, skip_mask=False)

        self._outlines = {agent: outline(space) for agent, space in layout.env_spec.action_spaces.items()}
        self._space_checks_left: float = _WATCHED_STEPS
        self._steps = 0
        self._live: dict[Agent, AgentRow] = {}
        self._finished: list[AgentRow] = []  # On this step.
        self._listed: list[Agent] | None = None  # `env.agents` while it equals the live agents.

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        """Start an episode."""
        settings = {-1: self.log.latest_settings()}
        self.log = EpisodeLog(settings, is_begun=True, seed=seed)
        if seed is not None:
            self.log.options, self.log.actions = None if options is None else own_copy(options), bytearray()
        self._frame.fill(0)
        self._steps, self._live, self._finished, self._listed = 0, {}, [], None
        self._space_checks_left = self._space_checks_left or 1
        self._clear()
        for own in self._agent_rows.values():
            own.forget()
        try:
            self._others.step = 1
            self._start(seed, options)
        except Exception as error:
            note_large_seed(error, seed)
            raise
        finally:
            self._others.step = 0
        if not self._live:
            raise EnvDataError("The env has no live agent after reset. Its reset must fill `agents`.")
        self._is_init[0] = True

    def step(self) -> bool:
        """Take one step, and say whether it ended the episode."""
        if self._space_checks_left:
            self._space_checks_left -= 1
            self._require_same_actions()
        log = self.log
        if (logged := log.actions) is not None:
            log.asked += self.asked()
            log.asked.append(None)
        self._steps += 1
        try:
            self._advance()
        finally:  # Only now does the row hold what was sent for an agent with no legal action.
            if logged is not None:
                for action, one_hot in self.actions:
                    logged += (action.argmax(-1) if one_hot else action).tobytes()
                log.steps += 1
                if len(logged) > MAX_ACTION_BYTES:
                    log.actions, log.asked = None, []
        for own in self._finished:
            if own.truncated[0]:  # Critics estimate its future from what it shows.
                own.show_latest()
        if self._live:
            return False
        truncated = any(own.truncated[0] for own in self._finished)
        self._done[0], self._terminated[0], self._truncated[0] = True, not truncated, truncated
        for own in self._agent_rows.values():
            if not own.done[0]:  # It never joined.
                own.finish(truncated=True)
        return True

    def comparable_row(self) -> Array:
        """A copy of the row without late rewards and repeated observations, which stored checksums do not cover."""
        whole = self._row.copy()
        for own in self._agent_rows.values():
            own.blank_extras()
        comparable, self._row[:] = self._row.copy(), whole
        return comparable

    def watch_spaces(self) -> None:
        """Look for a change in the action spaces before every step, and not only before the first few."""
        self._space_checks_left = math.inf

    def watch_infos(self, watcher: Writer) -> None:
        """Hand every info to `watcher`, as an `infos` dict, instead of writing it."""
        self._write_info = watcher
        for agent, own in self._agent_rows.items():
            own.write_info = lambda info, agent=agent: watcher({agent: info})

    def keep_other_infos(self, found: Found, env_id: int = 0) -> None:
        """Put the infos that have no place in the row into `found`."""
        self._others.found, self._others.env_id = found, env_id

    def watch_whole_infos(self, watcher: Callable[[Agent, Any], None]) -> None:
        """Hand every agent's info to `watcher` as the env gave it, in place of keeping other infos."""
        self._others.found = None
        for agent, own in self._agent_rows.items():
            if own.write_info is not None:
                own.write_info = functools.partial(_write_and_watch, own.write_info, watcher, agent)

    def watch_observations(self, watcher: Callable[[Agent, Any], None]) -> None:
        """Hand every observation to `watcher` as the env gave it, once it is written."""
        for agent, own in self._agent_rows.items():
            own.write_observation = functools.partial(_write_and_watch, own.write_observation, watcher, agent)

    @abstractmethod
    def asked(self) -> list[Agent]:
        """The agents that the env wants an action from, whether or not they have a legal one."""

    @abstractmethod
    def _start(self, seed: int | None, options: Any) -> None:
        """Reset the env and write the frame."""

    @abstractmethod
    def _advance(self) -> None:
        """Read the actions, `_clear`, step the env and write the frame."""

    def _require_same_actions(self) -> None:
        """Refuse to send an action to an agent whose action space is not the one that was laid out."""
        for agent, own in self._live.items():
            if own.acts[0] and outline(space := self.env.action_space(agent)) != self._outlines[agent]:
                raise EnvDataError(
                    f"The action space of {agent!r} changed after the env was built, to {space}. Give it one "
                    "space that holds every action, and an 'action_mask' that says which are legal now."
                )

    def _clear(self) -> None:
        """Remove what lasts for one step only."""
        self._passing[:] = self._blank
        if self._finished:
            for own in self._finished:
                own.hide()
                own.gone = not own.alive[0]
            self._finished = []

    def _is_cut(self) -> bool:
        """Whether this step ends the episode for agents that could go on."""
        if self._finished and self._options.done_on_any and self._steps:
            return True
        return self._steps == self._options.max_episode_steps

    def _agent_row(self, agent: Agent) -> AgentRow:
        try:
            return self._agent_rows[agent]
        except KeyError:
            raise EnvDataError(
                f"Agent {agent!r} appeared, but is not in possible_agents or group_map. "
                "List every agent that can appear in possible_agents or, if reset rewrites that, in group_map."
            ) from None

    def _join(self, own: AgentRow) -> None:
        own.join()
        self._live[own.agent] = own

    def _finish(self, own: AgentRow, truncated: bool) -> None:
        """Take a live agent out of the game. Its last observation is yet to be shown."""
        own.finish(truncated)
        own.hide()
        del self._live[own.agent]
        self._finished.append(own)
        self._listed = None

    @staticmethod
    def _show_finished(own: AgentRow, observation: Any, info: Any) -> None:
        """Show an agent that finished on this step."""
        own.show(observation, info)
        if own.truncated[0]:
            own.show_legal(observation, info)

    def _note_listed(self, agents: Iterable[Agent]) -> None:
        """Note `env.agents`, so that steps which leave it alone need not look for who joined or left."""
        listed = list(agents)
        self._listed = listed if len(listed) == len(self._live) else None

    def _pay(self, rewards: Mapping[Any, Any]) -> None:
        agent_rows = self._agent_rows
        for agent, reward in (rewards if type(rewards) is dict else require_dict(rewards, "rewards")).items():
            if (own := agent_rows.get(agent)) is None:
                self._require_nothing_lost(agent, rewards)
                continue
            if own.has_vector or (type(reward) is not float and type(reward) is not int):
                reward = own.as_reward(reward)
            if reward.any() if own.has_vector else reward:
                own.reward[0] += reward
                own.paid += reward

    def _require_nothing_lost(self, name: Any, rewards: Mapping[Any, Any]) -> None:
        """Refuse a reward for `name`, which is no agent, unless it is 0 or only sums up the agents' own."""
        with contextlib.suppress(Misfit, ValueError):
            if not is_nonzero(rewards[name]):
                return
            own = [as_array(paid) for agent, paid in rewards.items() if agent in self._agent_rows]
            if name == ALL and own and any(np.allclose(rewards[name], sum(own) / count) for count in (1, len(own))):
                return
        advice = "Pay a team's reward to each of its agents." if name == ALL else "Key `rewards` by those ids alone."
        raise EnvDataError(
            f"The env pays {brief(rewards[name])} to {name!r}, but the agents are {brief(list(self._agent_rows))}. "
            f"{advice}"
        )

    def _show_env(self, infos: Mapping[Any, Any]) -> None:
        """Write what belongs to no agent."""
        if self._write_state is not None:
            try:
                self._write_state(self.env.state())
            except Misfit as misfit:
                raise EnvDataError(f"The env gave {misfit.explain('state')}.") from None
        if type(infos) is not dict:
            require_dict(infos, "infos")
        if not self._agents.issuperset(infos) and self._write_info is not None:
            self._write_info({name: info for name, info in infos.items() if name not in self._agent_rows})


def _write_and_watch(write: Writer, watcher: Callable[[Agent, Any], None], agent: Agent, value: Any) -> None:
    write(value)
    watcher(agent, value)


def is_truncated(agent: Agent, terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]) -> bool:
    """Whether an agent that finishes is truncated. Its own flags come before those for all agents."""
    key = agent if terminations.get(agent) or truncations.get(agent) else ALL
    return bool(truncations.get(key)) and not terminations.get(key)
