"""`TurnCollector`: batch after batch of turns, for on-policy learning."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType
from tensordict.utils import NestedKey

from marlenv._errors import ArgumentError
from marlenv.collect.checkpoint import Tool
from marlenv.collect.collector import Collector
from marlenv.collect.env.base import EnvBase
from marlenv.collect.play.actor import ActorMaker, PolicyLike, make_actor
from marlenv.collect.play.runner import Runner
from marlenv.collect.workers.tensors import Form
from marlenv.data.leaves import Key
from marlenv.data.tensors import Tensors, nest
from marlenv.train.advantages import Estimator
from marlenv.train.episodes import EpisodeStats, as_keys
from marlenv.train.league.lineups import LEARNER
from marlenv.train.steps import Steps
from marlenv.train.turn_collector.actor import SelfPlayActor
from marlenv.train.turn_collector.credit import MoverTransitions
from marlenv.train.turn_collector.tape import WHILE_ACTING, TurnTape, step_size
from marlenv.train.turns import AfterDeath, require_after_death

_EPISODES = "_episodes"  # The other tools have the names of their groups, none of which starts so.

TurnBatch = tuple[dict[str, TensorDict], TensorDict]


class TurnCollector(Collector):
    """Yields `(turns, episodes)` for each batch of steps: the turns that closed, and the episodes that ended.

    It gives what a `Collector`, a `League`, `AgentTransitions` and `EpisodeStats` give together. But the policy is
    shown only the agents that act, each observation is stored once, and there is no other pass of a critic.

    `turns` has a flat TensorDict for each group that the learner plays. An entry has the keys that `AgentTransitions`
    gives, with `"advantage"` and `"value_target"`. Its `"next"` holds only the reward and the flags, and `"logits"`
    from which marlenv drew are not kept. `episodes` is the table of `EpisodeStats`.

    A turn's next value is what the policy writes when that agent next acts, so the turn closes then, or when the agent
    is done. After a truncation, the policy is called on the agent's last observation for its value alone. The
    `state_dict` holds the open turns and the episodes in progress too.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        policy: A function, `{group: policy}` or a `League`. It is called as in a league, on a flat TensorDict of a
            group's acting agents. It writes a value, and `"logits"` or an `"action"`.
        frames_per_batch: The steps in a batch, counted over all the envs.
        gamma: The discount for one turn.
        lmbda: The weight of longer returns, from 0 to 1.
        value_key: Where the policy writes the critic's values, with one number for each part of the reward.
        after_death: As for `AgentTransitions`.
        keep: As for `EpisodeStats`.
        total_frames: As for a `Collector`.
        exploration_type: As for a `Collector`.
        policy_in_workers: As for a `Collector`.
        lag: As for a `Collector`.
    """

    _KIND = "TurnCollector"

    def __init__(
        self,
        env: EnvBase,
        policy: PolicyLike,
        *,
        frames_per_batch: int,
        gamma: float,
        lmbda: float,
        value_key: NestedKey = "state_value",
        after_death: AfterDeath = None,
        keep: Iterable[NestedKey] = (),
        total_frames: int | None = None,
        exploration_type: InteractionType | str = "random",
        policy_in_workers: bool = False,
        lag: int = 0,
    ) -> None:
        self._estimator, self._after_death = Estimator(gamma, lmbda, value_key), require_after_death(after_death)
        self._keep = as_keys(keep)
        super().__init__(
            env,
            policy,
            frames_per_batch=frames_per_batch,
            total_frames=total_frames,
            exploration_type=exploration_type,
            policy_in_workers=policy_in_workers,
            lag=lag,
        )

    def __iter__(self) -> Iterator[TurnBatch]:  # type: ignore[override]
        return cast(Iterator[TurnBatch], super().__iter__())

    def _make_runner(self, policy: PolicyLike) -> Runner:
        driver = self._driver
        actor: Any = make_actor(driver, policy) if isinstance(policy, ActorMaker) else SelfPlayActor(driver, policy)
        if not actor.learner_groups():
            raise ArgumentError(
                "A TurnCollector needs a policy that learns and writes values, but this one plays no group. For the "
                "turns of random play, use a Collector and AgentTransitions."
            )
        self._learner_groups = actor.learner_groups
        return Runner(driver, actor, functools.partial(TurnTape, value_key=self._estimator.value_key, keep=self._keep))

    def _known_forms(self) -> dict[Key, Form]:
        return {}

    def _step_size(self) -> int:
        return 2 * step_size(self._driver.layout, self._keep)  # The turns are a copy.

    def _make_tools(self) -> Mapping[str, Tool]:
        estimator = self._estimator
        make = functools.partial(
            MoverTransitions,
            gamma=estimator.gamma,
            lmbda=estimator.lmbda,
            value_key=estimator.value_key,
            after_death=self._after_death,
        )
        return {_EPISODES: EpisodeStats(keep=self._keep), **{group: make(group) for group in self._driver.group_sizes}}

    @torch.no_grad()
    def _convert(self, batch: TensorDict, tools: Mapping[str, Any]) -> tuple[TurnBatch, Mapping[str, Tool]]:
        steps, following, turns, played = Steps(batch, is_next=True), dict(tools), {}, self._learner_groups()
        episodes, following[_EPISODES] = tools[_EPISODES]._after(steps)
        for group, size in self._driver.group_sizes.items():
            if group in played or tools[group].has_begun():
                turns[group], following[group] = tools[group]._after(steps)
                _add(turns[group], self._constants(group, len(turns[group]), "league" not in turns[group].keys()))
            if not steps.has(group, "league"):
                _add(episodes.get(group), self._lineups((len(episodes), size)))
        return (turns, episodes), following

    def _constants(self, group: str, count: int, with_lineups: bool) -> Tensors:
        """The keys that are the same in every turn, and so were not recorded."""
        inputs, device = self._driver.group_inputs[group], self._driver.device
        constants: Tensors = {
            key: torch.full((count, *inputs[key].shape[1:]), flag, device=device)
            for key, flag in WHILE_ACTING.items()
            if key in inputs
        }
        return constants | self._lineups((count,)) if with_lineups else constants

    def _lineups(self, shape: tuple[int, ...]) -> Tensors:
        """The lineups of a league without opponents, so that a script serves with and without one."""
        full = functools.partial(torch.full, shape, device=self._driver.device)
        return {("league", "policy"): full(LEARNER), ("league", "learner"): full(True)}


def _add(target: TensorDict, tensors: Tensors) -> None:
    for name, value in nest(tensors, target.batch_size, {}, target.device).items():
        target._set_str(name, value, inplace=False, validated=True)  # `set` would check them again, which is slow.
