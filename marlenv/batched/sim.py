"""The sim of a batched env: it hands the env its arrays, and turns what the env writes there into frames."""

from collections.abc import Callable
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError
from marlenv._warnings import Warner
from marlenv.batched.env import BatchedEnv, declaration_of
from marlenv.batched.extras import Extras
from marlenv.batched.links import AgentArrays, find_runs
from marlenv.batched.lives import Lives, Standing
from marlenv.batched.mistakes import explain
from marlenv.batched.moves import Actions, LegalActions
from marlenv.batched.rows import ALL, Rows, any_last
from marlenv.chance import pcg
from marlenv.chance.seeds import fresh_seeds
from marlenv.layout.frames import Frames
from marlenv.layout.layout import FLAGS
from marlenv.layout.leaves import Array, Arrays, Role


class BatchedSim:
    """Resets and steps some rows of a `BatchedEnv`.

    Attributes:
        game: Every array that, with the frames, makes up the games in progress.
    """

    def __init__(self, env: BatchedEnv, frames: Frames, warner: Warner) -> None:
        self._env, self._warner = env, warner
        layout, declaration = frames.layout, declaration_of(env)
        self._agents, self._num_envs = layout.roster.agents, len(frames.rows)
        self._turn_based, self._observe_all = declaration.turn_based, layout.options.observe == "all"
        shape = (self._num_envs, len(self._agents))
        seen = layout.observation_spaces
        observations = AgentArrays(layout, self._num_envs, seen, lambda agent: layout.describe(seen[agent], ""))
        self._observations = observations.links(frames.arrays, "observation")
        self._actions = Actions(frames, self._num_envs)
        self._legal = LegalActions(frames, self._num_envs, declaration.has_action_mask)
        self._extras = Extras(frames, self._num_envs, declaration)
        self._lives = Lives(*shape, layout.options)
        self._movers = np.eye(shape[1] + 2, shape[1], -1, bool) if self._turn_based else None  # By `turn + 1`.

        cleared = {"reward": np.zeros(shape + declaration.reward_shape)}
        cleared |= {flag: np.zeros(shape, bool) for flag in ("terminated", "truncated")}
        raised = {"present": np.ones(shape, bool)}
        if self._turn_based:
            cleared["turn"] = np.zeros(self._num_envs, np.int64)
        else:
            raised["acts"] = np.ones(shape, bool)
        self._given = {name: Rows(array) for name, array in (cleared | raised).items()}
        self._clear_reward = self._given["reward"].filler(0)
        self._start_rows: list[Callable[[Any], None]] = [
            *(
                Rows(one).filler(0)
                for one in (*cleared.values(), *observations.arrays.values(), *self._extras.values.values())
            ),
            *(
                Rows(one).filler(1)
                for one in (*raised.values(), *self._legal.authors.arrays.values(), *self._extras.masks.values())
            ),
            *(Rows(frames.arrays[key]).filler(0) for key in layout.with_role(Role.FAILED, Role.REWARD)),
            self._legal.start,
        ]
        self._root = {name: frames.arrays[(name,)][:, 0] for name in ("is_init", *FLAGS)}
        self._by_group = {
            name: [(Rows(frames.arrays[run.group, name][:, run.in_group]), run.in_env) for run in find_runs(layout)]
            for name in ("alive", "mask", "reward", *FLAGS)
        }

        own = {name: np.repeat(first[None], self._num_envs, 0) for name, first in declaration.arrays.items()}
        own["rng"] = pcg.seeded(fresh_seeds(self._num_envs))
        attributes = {
            "num_envs": self._num_envs,
            "observation": observations.tree,
            "action": self._actions.authors.tree,
        }
        if self._legal.authors.arrays:
            attributes["action_mask"] = self._legal.authors.tree
        vars(env).update(attributes | self._extras.attributes | cleared | raised | own)
        self.game: Arrays = {(name,): array for name, array in (own | cleared | raised).items()}
        self.game |= self._extras.values | self._extras.masks
        for name, arrays in (("observation", observations.arrays), ("action_mask", self._legal.authors.arrays)):
            self.game |= {(name, *key): array for key, array in arrays.items()}
        self.game |= {("lives", name): array for name, array in self._lives.arrays.items()}

    def reset(self, ids: Array, options: Any) -> None:
        """Start new episodes."""
        ids, index = self._index(ids)
        for start in self._start_rows:
            start(index)
        self._run("reset", ids, options)
        standing = self._lives.start(index, *self._flags(index))
        if np.count_nonzero(standing.env_done):
            raise EnvDataError("The env has no live agent after reset. Leave one `present`, with neither flag set.")
        self._show(ids, index, standing, is_init=True)

    def step(self, ids: Array) -> Array:
        """Take one step, and return the ids whose episode ended."""
        ids, index = self._index(ids)
        self._actions.read(index)
        self._clear_reward(index)
        self._run("step", ids)
        standing = self._lives.advance(index, *self._flags(index))
        self._pay(index, standing)
        self._show(ids, index, standing, is_init=False)
        return ids[standing.env_done.nonzero()]

    def _index(self, ids: Array) -> tuple[Array, Any]:
        return (np.arange(len(ids)), ALL) if len(ids) == self._num_envs else (ids, ids)

    def _flags(self, index: Any) -> list[Array]:
        return [self._given[name].get(index) for name in ("present", "terminated", "truncated")]

    def _show(self, ids: Array, index: Any, standing: Standing, *, is_init: bool) -> None:
        playing = standing.alive | standing.cut
        in_view = playing | standing.left
        asked = self._asked(index, playing)
        observed = in_view if self._observe_all or not self._turn_based else asked | standing.left
        hidden = None if np.count_nonzero(observed) == observed.size else ~observed
        for link in self._observations:
            link.show(ids, index, hidden)
        can_move = self._legal.show(ids, index, (asked | standing.just_truncated) & observed)
        self._extras.show(ids, index, in_view)
        self._write("alive", index, standing.alive)
        self._write("mask", index, asked & standing.alive & can_move)
        self._write("done", index, standing.terminated | standing.truncated)
        self._write("terminated", index, standing.terminated)
        self._write("truncated", index, standing.truncated)
        self._root["is_init"][index] = is_init
        self._root["done"][index] = standing.env_done
        self._root["terminated"][index] = standing.env_done ^ standing.env_truncated
        self._root["truncated"][index] = standing.env_truncated

    def _asked(self, index: Any, playing: Array) -> Array:
        """The agents that the env wants an action from."""
        if self._movers is None:
            return self._given["acts"].get(index) & playing
        turn = self._given["turn"].get(index)
        movers = self._movers.take(turn + 1, 0, mode="clip") & playing
        if np.count_nonzero(movers) < np.count_nonzero(goes_on := any_last(playing)):
            place = np.flatnonzero(goes_on & ~any_last(movers))[0]
            raise EnvDataError(
                f"The env set `turn` to {turn[place]}, but the agents in that game are those at "
                f"{np.flatnonzero(playing[place]).tolist()} in {self._agents}. Give the turn to one of them."
            )
        return movers  # type: ignore[no-any-return]

    def _pay(self, index: Any, standing: Standing) -> None:
        reward = self._given["reward"].get(index).astype(np.float32) + np.float32(0)  # Adding 0 turns -0 into 0.
        if np.count_nonzero(standing.gone) and reward[standing.gone].any():
            agent = self._agents[np.argwhere(reward.reshape(*standing.gone.shape, -1).any(-1) & standing.gone)[0, 1]]
            self._warner.warn(
                "late reward",
                f"Agent {agent!r} was paid after it finished, which is left out. To pay it, flag it later.",
            )
            reward[standing.gone] = 0
        self._write("reward", index, reward)

    def _write(self, name: str, index: Any, values: Array) -> None:
        for leaf, agents in self._by_group[name]:
            leaf.put(index, values[:, agents].reshape(len(values), *leaf.array.shape[1:]))

    def _run(self, method: str, ids: Array, *arguments: Any) -> None:
        try:
            result = getattr(self._env, method)(ids.copy(), *arguments)
        except Exception as error:
            explain(error, self._env, method, ids)
            raise
        if result is not None:
            raise EnvDataError(
                f"{type(self._env).__name__}.{method} returned a {type(result).__name__}, which marlenv would not "
                "read. Return nothing, and write into self.observation, self.reward and the other arrays."
            )
