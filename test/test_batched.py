"""`BatchedEnv`, against the same games written for PettingZoo."""

import pytest
from batched_envs import PlainRace, Race
from helpers import assert_same

from marlenv import MarlGroupMapType, PettingZooEnv, VectorEnv

INFOS = {"info_spaces": {"sprinted_home": bool}}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"done_on_any": True, "reseed": True},
        {"max_episode_steps": 3, "categorical_actions": False},
        {"group_map": MarlGroupMapType.ONE_GROUP_PER_AGENT, "use_action_mask": False},
        {"group_map": {"back": ["runner_1", "runner_0"]}, "num_workers": 2},
    ],
)
def test_a_batched_race_gives_the_data_of_the_plain_one(options):
    with VectorEnv(Race, 30, seed=4, **options) as ours, VectorEnv(PlainRace, 30, seed=4, **options, **INFOS) as plain:
        data = ours.rollout(40, break_when_any_done=False)
        assert_same(data, plain.rollout(40, break_when_any_done=False))
    assert data["next", "done"].sum() > 150


@pytest.mark.parametrize("compiled", [False, True])
def test_one_batched_env_is_a_pettingzoo_env(compiled):
    ours, plain = PettingZooEnv(Race(compiled), seed=1), PettingZooEnv(PlainRace, seed=1, **INFOS)
    assert_same(ours.rollout(50, break_when_any_done=False), plain.rollout(50, break_when_any_done=False))
    assert_same(ours.rollout(50), plain.rollout(50))
