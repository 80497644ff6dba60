"""Generalised advantage estimation, over an agent's turns or over a team's steps."""

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from marlenv._errors import ArgumentError, ArgumentTypeError, require_flag
from marlenv.train.flags import any_of, as_weights, spread, zero_unless
from marlenv.train.order import Order, require_order
from marlenv.train.steps import GroupSteps, Steps, as_key
from marlenv.train.turns import (
    AfterDeath,
    Turns,
    find_late_rewards,
    refuse_late_rewards,
    require_after_death,
    sum_ahead,
    turn_endings,
)

LOSS_MASK = "shifted_valid"  # The one key that TorchRL's losses heed both in their means and in normalize_advantage.
_RUN_CRITIC = "Run the critic on the batch and on batch['next'] first."


@torch.no_grad()
def gae(
    batch: TensorDictBase,
    group: str,
    *,
    gamma: float,
    lmbda: float,
    value_key: NestedKey = "state_value",
    after_death: AfterDeath = None,
    team: bool = False,
) -> TensorDictBase:
    """Write `"advantage"`, `"value_target"` and `"valid"` into a group, and return the batch.

    A turn earns the sum of its rewards and is discounted once. The steps that open a turn are valid, and in a league
    only the learner's; the others hold 0. Where all agents always act, this is ordinary GAE. A batch that ends with an
    open turn is refused: use `AgentTransitions` for turn-based games.

    `"valid"` is also written as `"shifted_valid"`, by which TorchRL's losses skip the other steps. If the batch has
    only one group, that key is at the root too.

    Args:
        batch: Steps in order, with time as the last dimension.
        group: The group to compute for.
        gamma: The discount for one turn.
        lmbda: The weight of longer returns, from 0 to 1.
        value_key: Where the critic's values are, in the group and in `("next", group)`. They have
            the shape of the rewards.
        after_death: What to do with a reward for an agent that has finished. None refuses it, `"ignore"` leaves it
            out, and `"credit"` adds it to a terminated agent's last turn.
        team: Estimate over every step and by the root's flags, for agents that wait or are dead too. `gamma` is then
            for one step, and the dead's rewards count unless they are ignored. If the group has no values, the root
            must have one for the whole team.
    """
    estimator, after_death = Estimator(gamma, lmbda, value_key), require_after_death(after_death)
    agents = GroupSteps(Steps(batch), group)
    estimate = _over_steps if require_flag("team", team) else _over_turns
    advantage, target, valid = (
        result.reshape(*batch.batch_size, *result.shape[2:]) for result in estimate(agents, estimator, after_death)
    )
    for name, result in {"advantage": advantage, "value_target": target, "valid": valid, LOSS_MASK: valid}.items():
        batch.set((group, name), result)
    if len(agents.steps.sizes) == 1:
        batch.set(LOSS_MASK, valid)
    return batch


def _over_turns(agents: GroupSteps, estimator: "Estimator", after_death: AfterDeath) -> tuple[Tensor, Tensor, Tensor]:
    """The advantages, the value targets and where they are valid."""
    reward, value, next_value = estimator.read(agents)
    done, terminated = turn_endings(agents, after_death)
    failed = agents.flag("next", "failed")
    turns = Turns.find(agents.openings(), agents.acting("next"), done, failed, agents.is_init(), reward)
    questions = find_late_rewards(agents, after_death) | {("open",): any_of(turns.left_open())}
    refuse_late_rewards(agents, answers := require_order(agents.steps, questions))
    if answers.get(("open",)):
        raise ArgumentError(
            f"The batch ends, or an env in it is reset, while a turn of group {agents.name!r} is open. Leaving such "
            "turns out would bias the advantages. Use AgentTransitions(group, gamma=..., lmbda=...), which keeps them "
            "for the next batch, or pass team=True to estimate over every step. Whole episodes have no open turn."
        )
    advantage = estimator.advantage(turns, value, next_value, terminated)
    valid = as_weights(turns.closed, advantage)
    return zero_unless(advantage, valid), zero_unless(advantage + value, valid), turns.closed[..., None]


def _over_steps(agents: GroupSteps, estimator: "Estimator", after_death: AfterDeath) -> tuple[Tensor, Tensor, Tensor]:
    """`_over_turns`, as if every step of an episode were a turn of every agent."""
    reward, value, next_value = estimator.read(agents, or_root=True)
    if after_death == "ignore":
        reward = zero_unless(reward, as_weights(~agents.already("done"), reward))
    done, void = agents.flag("next", "done"), agents.flag("next", "failed")
    if not done.is_meta and not (real := Order.read(agents.steps)[0].real).all():
        void = void | torch.from_numpy(~real).to(void.device)[..., None]
    always = torch.ones_like(done)
    turns = Turns.find(always, always, done, void, agents.is_init(), reward)
    advantage = estimator.advantage(turns, value, next_value, agents.flag("next", "terminated"))
    return advantage, advantage + value, (agents.openings() & ~void)[..., None]


class Estimator:
    """The settings of generalised advantage estimation, and its arithmetic."""

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    def __init__(self, gamma: float, lmbda: float, value_key: NestedKey) -> None:
        for name, number in (("gamma", gamma), ("lmbda", lmbda)):
            if not hasattr(number, "__float__"):
                raise ArgumentTypeError(f"{name} must be a number from 0 to 1, not {number!r}.")
            if not 0 <= number <= 1:
                raise ArgumentError(f"{name} must be from 0 to 1, not {number}.")
        self.gamma, self.lmbda, self.value_key = gamma, lmbda, as_key("value_key", value_key)

    def read(self, agents: GroupSteps, *, or_root: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """The rewards, the values and the next values, each `[envs, time, agents, k]`."""
        reward, steps, key = agents.rewards(), agents.steps, self.value_key
        at_root = or_root and steps.has(*key) and not steps.has(agents.name, *key)
        read, place = (agents.shared, key) if at_root else (agents.vectors, (agents.name, *key))
        value, next_value = (read(*side, *place, size=reward.shape[3], hint=_RUN_CRITIC) for side in ((), ("next",)))
        return reward.to(torch.promote_types(reward.dtype, value.dtype)), value, next_value

    def advantage(
        self, turns: Turns, value: Tensor, next_value: Tensor, terminated: Tensor, margin: Tensor | int = 0
    ) -> Tensor:
        """The advantage of each closed turn, where it opens.

        A turn's estimate takes in a chain of the agent's later turns. Whether a turn closes in time depends on how it
        went, so a chain that stopped only at open turns would favour some outcomes. It therefore takes in no turn that
        opens in the last `margin` steps, closed or not. The caller passes the greatest `Turns.longest_wait` so far.
        """
        bootstrap = turns.outcome(next_value.to(turns.reward.dtype), ~terminated)
        error = (self.gamma * bootstrap).add_(turns.reward).sub_(value)
        # Within a turn the sum is handed on whole. Between turns it decays, and at an ending it stops.
        steps_left = torch.arange(error.shape[1] - 1, -1, -1, device=error.device)
        links = turns.stops & ~turns.ends & spread((steps_left > margin)[:, None], error.shape[2])
        weights = as_weights(links, error) * (self.gamma * self.lmbda)
        weights += as_weights(~turns.stops, error)
        return sum_ahead(zero_unless(error, as_weights(turns.closed, error)), weights.to(error.dtype))
