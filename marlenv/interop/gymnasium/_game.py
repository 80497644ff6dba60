"""A game as its agents see it, one at a time and in their own spaces."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np

from marlenv._errors import ArgumentError, EnvStateError
from marlenv.collect.env.base import driver_of
from marlenv.collect.env.dicts import encode_actions
from marlenv.collect.env.single import PettingZooEnv
from marlenv.data.accessors import make_reader
from marlenv.data.actions import checked_action
from marlenv.data.leaves import MASK, Array, Arrays, as_dicts, corner, under
from marlenv.data.options import Agent
from marlenv.envs.block import own_copy
from marlenv.envs.pettingzoo.block import SimBlock
from marlenv.pool.host import Host

Outcome = tuple[Any, Any, bool, bool, dict[str, Any]]


class Game:
    """A `PettingZooEnv` and a `GameAgent` for each of its agents.

    Attributes:
        infos: Each agent's info on the latest step, as the env gave it. None if the row holds all that is kept.
    """

    def __init__(self, task: Any, options: dict[str, Any]) -> None:
        self.env = PettingZooEnv(task, **options)
        self.driver = driver_of(self.env)
        self.infos: dict[Agent, dict[Any, Any]] | None = None
        block = cast(Host, self.driver.pool.host).block
        if isinstance(block, SimBlock) and self.driver.layout.options.info_spaces is not False:
            self.infos = {}
            block.sim(0).watch_whole_infos(functools.partial(_keep_info, self.infos))
        self.players = {
            agent: GameAgent(self, group, index)
            for group, members in self.driver.layout.groups.items()
            for index, agent in enumerate(members)
        }

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        """Start a new game."""
        self.driver.pool.seed(seed, self.driver.everyone.ids)
        self._forget_infos()
        self.driver.pool.reset(self.driver.everyone.ids, options)
        for player in self.players.values():
            player.start()

    @property
    def is_over(self) -> bool:
        """Whether the game has ended for every agent."""
        return not self.driver.pool.all_ready()

    def step(self) -> None:
        """Step on the actions that the players have put."""
        self._forget_infos()
        self.driver.pool.step(self.driver.everyone.ids, autoreset=False)
        for player in self.players.values():
            player.note_step()

    def _forget_infos(self) -> None:
        if self.infos:
            self.infos.clear()


class GameAgent:
    """One agent's share of the game's row.

    Attributes:
        reward: What it has earned since its last `outcome`, with one entry for each objective.
    """

    def __init__(self, game: Game, group: str, index: int) -> None:
        self._layout = layout = game.driver.layout
        self.group, self.index, self.agent = group, index, layout.groups[group][index]
        self.views = {key: view[0, index, ...] for key, view in under(game.driver.arrays, group).items()}
        self.reward = np.zeros(layout.env_spec.reward_sizes.get(self.agent, 1))
        self._only_me = np.arange(len(layout.groups[group])) == index
        self._observe = make_reader(layout.observation_spaces[self.agent], under(self.views, "observation"))
        self._whole_infos = game.infos
        self._infos = {
            key: make_reader(slot.space, under(self.views, "info", *key))
            for key, slot in layout.info_slots[group].items()
        }
        self._own_choices = [  # Where its own values lie in each mask, which may be padded for teammates.
            ((MASK, *path), corner(leaf.choices().shape), leaf.choices())
            for path, leaf in layout.discrete_actions(self.agent).items()
        ]
        self._ending: tuple[Any, dict[str, Any]] | None = None  # Its last observation and info, once it has finished.

    @property
    def acts(self) -> bool:
        """Whether the game waits for its action."""
        return bool(self.views[("mask",)])

    def start(self) -> None:
        """Take note of a new game."""
        self.reward.fill(0)
        self._ending = None

    def note_step(self) -> None:
        """Take note of a step of the game. It may pay an agent that has finished, or bring it back."""
        self.reward += self.views[("reward",)][: self.reward.size]
        if not self.views[("done",)]:
            self._ending = None
        elif self._ending is None:
            self._ending = self._observe(), self._info()

    def put(self, action: Any) -> None:
        """Choose an action from the agent's own space."""
        acting = {group: np.zeros((1, len(members)), bool) for group, members in self._layout.groups.items()}
        acting[self.group][0] = self._only_me
        arrays = encode_actions(self._layout, [{self.agent: action}], acting)
        self.put_arrays({key: array[0, self.index, ...] for key, array in under(arrays, self.group).items()})

    def put_arrays(self, arrays: Arrays) -> None:
        """Choose an action in its stored form."""
        for key in under(self._layout.actions, self.group):
            given = arrays.get(key)
            shared = None if given is None else np.broadcast_to(given, (len(self._only_me), *given.shape))
            checked = checked_action(self._layout, (self.group, *key), shared, self._only_me, np.arange(1))
            self.views[key][...] = checked[self.index]

    def legal(self) -> Array:
        """The masks of the action's discrete parts, end to end. They allow everything if it is not to act."""
        masks = [self.views[key][index][choices] for key, index, choices in self._own_choices]
        return np.concatenate(masks) | (not self.acts) if masks else np.zeros(0, bool)

    def opening(self) -> tuple[Any, dict[str, Any]]:
        """What `reset` returns. The reward so far stays for the first step, and so does the info of a finished game."""
        return (self._observe(), self._info()) if self._ending is None else (copy.deepcopy(self._ending[0]), {})

    def outcome(self) -> Outcome:
        """What `step` returns."""
        terminated, truncated = (bool(self.views[(flag,)]) for flag in ("terminated", "truncated"))
        observation, info = self._ending or (self._observe(), {})
        return observation, _as_paid(self._take_reward()), terminated, truncated, info | self._info()

    def _take_reward(self) -> Array:
        reward, self.reward = self.reward, np.zeros_like(self.reward)
        return reward

    def _info(self) -> dict[str, Any]:
        if self._whole_infos is not None:
            return dict(self._whole_infos.get(self.agent, {}))
        given = {key: read() for key, read in self._infos.items() if self.views[("info_mask", *key)]}
        scalars = {key: one.item() for key, one in given.items() if isinstance(one, np.ndarray) and not one.ndim}
        return as_dicts(given | scalars) if given else {}


class BaseAgentEnv(gymnasium.Env[Any, Any]):
    """What both kinds of Gymnasium env share."""

    def __init__(self, game: Game, agent: Agent) -> None:
        if agent not in game.players:
            raise ArgumentError(f"There is no agent {agent!r}. The agents are {list(game.players)}.")
        self._game, self._player = game, game.players[agent]
        layout, inner = game.driver.layout, game.env.unwrapped
        self.observation_space = copy.deepcopy(layout.observation_spaces[agent])
        self.action_space = copy.deepcopy(layout.env_spec.action_spaces[agent])
        if self._player.reward.size > 1:  # Summed over the steps between two turns, a reward has no known bounds.
            self.reward_space = gymnasium.spaces.Box(-np.inf, np.inf, self._player.reward.shape, np.float64)
        metadata = getattr(inner, "metadata", {})
        self.metadata = {"render_modes": list(metadata.get("render_modes", []))}
        if "render_fps" in metadata:
            self.metadata["render_fps"] = metadata["render_fps"]
        self.render_mode = getattr(inner, "render_mode", None)
        self._playing = False
        self._legal = np.ones_like(self._player.legal())

    def action_masks(self) -> Array:
        """The legal actions as a bool array. The parts of a MultiDiscrete lie end to end."""
        if not self._legal.size:
            raise ArgumentError(f"Only discrete actions have masks, and the action space is {self.action_space}.")
        if joint := self._game.driver.layout.joint_masks.get(self._player.agent):
            raise ArgumentError(
                "The env gives a joint mask, which a mask for each part of the action cannot express. "
                f"Read 'action_mask' from the {joint[0][1]}, or wrap the env so that its action is one Discrete."
            )
        return self._legal.copy()

    def _require_playing(self) -> None:
        if not self._playing:
            raise EnvStateError("The episode is done or has not started. Call reset() first.")


def _keep_info(infos: dict[Agent, dict[Any, Any]], agent: Agent, info: Any) -> None:
    """Keep a copy of an agent's info. Gymnasium needs a dict, so any other info goes under `"info"`."""
    infos[agent] = _copied(info if isinstance(info, Mapping) else {"info": info})


def _copied(info: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _copied(value) if type(value) is dict else own_copy(value) for name, value in info.items()}


def _as_paid(reward: Array) -> float | Array:
    return float(reward[0]) if reward.size == 1 else reward
