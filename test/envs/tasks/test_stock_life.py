"""Signs of life in every stock task. A simulator that is broken fails these even if marlenv copies it faithfully."""

import itertools

import pytest
import torch
from stock import SHORT, pairs

from marlenv import PettingZooEnv, step_mdp

# The speaker sees only its goal, and Alice only her message and key. Both last for the episode.
CONSTANT_VIEWS = {"simple_speaker_listener": {"speaker_0"}, "simple_crypto": {"alice_0"}}
LONGER = {"pistonball": {"max_cycles": 10}, "knights_archers_zombies": {"max_cycles": 400}}


def make(name, parallel):
    stem = name.rpartition("_v")[0]
    kwargs = SHORT.get(stem, {}) | LONGER.get(stem, {})
    return PettingZooEnv(name, parallel, observe="acting", **kwargs)


def views(step, env):
    """The observation of each agent that acts, as bytes."""
    return {
        agent: b"".join(leaf[index].numpy().tobytes() for leaf in step[group].select("observation").values(True, True))
        for group, members in env.group_map.items()
        for index, agent in enumerate(members)
        if step[group, "mask"][index]
    }


def play(env, draws=1):
    """Steps without end, each with the last of `draws` random actions. Games are dealt by their number."""
    games = itertools.count()
    step = env.reset(seed=next(games))
    while True:
        for _ in range(draws):
            step = env.rand_action(step)
        step = env.step(step)
        yield step
        step = env.reset(seed=next(games)) if step["next", "done"] else step_mdp(step)


@pytest.mark.parametrize(("name", "parallel"), pairs())
def test_views_change_within_an_episode_and_rewards_are_paid(name, parallel):
    env = make(name, parallel)
    still = {agent for members in env.group_map.values() for agent in members}
    constant, paid = CONSTANT_VIEWS.get(name.rpartition("_v")[0], set()), False
    for step in itertools.islice(play(env), 3000):
        if step["is_init"]:
            first = {}
        still -= {agent for agent, view in views(step, env).items() if first.setdefault(agent, view) != view}
        rewards = torch.cat([step["next", group, "reward"] for group in env.group_map])
        assert rewards.isfinite().all()
        paid |= bool(rewards.any())
        if paid and still == constant:
            return
    pytest.fail(f"The views of {sorted(still)} never changed. Rewards were {'' if paid else 'never '}paid.")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parallel"), pairs())
def test_other_actions_lead_to_other_views(name, parallel):
    def games(draws):
        env, played = make(name, parallel), []
        for step in itertools.islice(play(env, draws), 30):
            played += [[]] if step["is_init"] else []
            played[-1].append(views(step, env))
        return played

    both = list(zip(games(draws=1), games(draws=2), strict=False))
    assert all(one[0] == other[0] for one, other in both)
    assert any(mine != theirs for one, other in both for mine, theirs in zip(one, other, strict=False))
