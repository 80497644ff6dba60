"""`env.replay` plays a recorded episode again, whatever the layout that it was recorded in."""

import pytest
import torch
from batched_envs import PlainRace, Race
from envs import knockout
from helpers import refused

from marlenv import AgentTransitions, Collector, MarlGroupMapType, PettingZooEnv, VectorEnv, WholeEpisodes

ONE, EACH = MarlGroupMapType.ALL_IN_ONE_GROUP, MarlGroupMapType.ONE_GROUP_PER_AGENT
LAYOUTS = [
    {},
    {"group_map": ONE, "categorical_actions": False},
    {"group_map": EACH, "use_mask": False, "use_action_mask": False},
]


def spread(**options):
    return PettingZooEnv("simple_spread_v4", max_cycles=4, **options)


def assert_replays(env, record, expected):
    first, *outcomes = env.replay(record)
    assert (first == expected[0].select(*first.keys(True, True))).all()
    assert len(outcomes) == len(expected) > 1
    assert (torch.stack(outcomes) == expected["next"]).all()


@pytest.mark.parametrize(
    ("task", "layouts"),
    [
        ("tictactoe_v3", [*LAYOUTS, {"observe": "acting"}]),
        ("simple_speaker_listener_v4", LAYOUTS),
        (knockout, [{}, {"observe": "acting"}]),
    ],
)
def test_an_episode_of_any_layout_replays_in_any_other(task, layouts):
    envs = [PettingZooEnv(task, **layout) for layout in layouts]
    for source in envs:
        record = source.rollout(30)
        record["extra", "action"] = torch.zeros(len(record), 7)
        paid = source.by_agent(record["next"], "reward")
        for env in envs:
            assert [env.by_agent(frame, "reward") for frame in list(env.replay(record))[1:]] == paid


def test_a_cut_episode_replays_whoever_was_observed():
    every, acting = (PettingZooEnv("tictactoe_v3", max_episode_steps=3, observe=who) for who in ("all", "acting"))
    assert len(list(every.replay(acting.rollout(9)))) == len(list(acting.replay(every.rollout(9)))) == 4


def test_padded_episodes_of_a_batched_env_replay_in_its_plain_task():
    batch = next(iter(Collector(VectorEnv(Race, 3, seed=0), frames_per_batch=90)))
    episodes, plain = WholeEpisodes()(batch), PettingZooEnv(PlainRace)
    assert not episodes["filled"].all()
    for episode in episodes:
        frames = list(plain.replay(episode))
        assert len(frames) == episode["filled"].sum() + 1
        assert frames[-1]["done"]


def test_continuous_actions_replay_in_one_env_and_in_many():
    record = spread(continuous_actions=True, return_state=True).rollout(9)
    assert_replays(spread(continuous_actions=True, return_state=True), record, record)
    venv = VectorEnv("simple_spread_v4", 2, max_cycles=4, continuous_actions=True)
    row = venv.rollout(3)[1]
    assert torch.equal(list(venv.replay(row))[-1]["agent", "observation"], row["next", "agent", "observation"][-1])


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (("next", "agent", "reward"), "after step 2: 'reward' of 'agent_1'"),
        (("agent", "observation"), "after step 1: 'observation' of 'agent_1' at [0]"),
    ],
)
def test_a_difference_is_raised_where_it_is_and_rounding_is_none(key, words):
    env = spread()
    record = env.rollout(9)
    record[key][2, 1, 0] += 2e-6
    assert len(list(env.replay(record))) == 5
    record[key][2, 1, 0] += 0.01
    with refused(RuntimeError, words):
        list(env.replay(record))


def test_steps_that_cannot_be_replayed_are_refused_at_the_call():
    env = spread()
    two = env.rollout(8, break_when_any_done=False)
    for steps, words in [
        (two[1:4], "do not start an episode"),
        (two, "steps[:4]"),
        (two[:0], "no steps"),
        (two.reshape(2, 4), "data[0]"),
        (two[:4].exclude("episode_seed"), "no 'episode_seed'"),
        (spread(reseed=False).rollout(4), "has no seed"),
        (AgentTransitions("agent")(two), "turns"),
        (spread(N=2).rollout(4), "group_map="),
    ]:
        with refused(ValueError, words):
            env.replay(steps)


def test_reset_options_reach_the_env():
    class Told(PlainRace):
        def reset(self, seed=None, options=None):
            self.told = options
            return super().reset(seed)

    env = PettingZooEnv(Told)
    record = env.rollout(3)
    env.set_options({"level": 1})
    assert [
        env.unwrapped.told for options in (None, {"level": 2}) for _ in env.replay(record[:1], options=options)
    ] == [{"level": level} for level in (1, 1, 2, 2)]


def test_an_env_that_is_moved_during_its_replay_says_so():
    env = spread()
    frames = env.replay(env.rollout(4))
    env.step(env.rand_action(next(frames)))
    with refused(RuntimeError, "during its replay"):
        next(frames)


def test_later_episodes_are_those_that_would_have_come():
    env, undisturbed = spread(seed=1), spread(seed=1)
    record = spread(seed=2).rollout(4)
    for _ in range(3):
        list(env.replay(record))
        assert (env.rollout(4) == undisturbed.rollout(4)).all()


def test_later_episodes_do_not_repeat_in_an_env_with_its_own_generator():
    env = spread(seed=1, reseed=False)
    record, starts = env.rollout(4), set()
    for _ in range(3):
        list(env.replay(record))
        starts.add(env.reset()["agent", "observation"].sum().item())
    assert len(starts) == 3


def test_a_twins_episode_is_filmed_in_its_task_and_the_other_way_round():
    twin = VectorEnv("fast/tictactoe", 3, seed=0, observe="acting")
    episode = WholeEpisodes()(twin.rollout(9, break_when_any_done=False))[0]
    with PettingZooEnv("tictactoe_v3", render_mode="rgb_array", screen_height=100) as env:
        pictures = {env.render().tobytes() for _ in env.replay(episode)}
        assert len(pictures) == episode["filled"].sum() + 1
        assert list(twin.replay(env.rollout(9)))[-1]["done"]


def test_an_env_in_a_worker_replays_with_the_groups_that_its_user_named():
    groups = {"red": ["agent_2", "agent_0"], "blue": ["agent_1"]}
    record = spread(group_map=groups).rollout(9)
    with VectorEnv("simple_spread_v4", 2, num_workers=1, max_cycles=4, group_map=groups) as venv:
        assert torch.equal(
            list(venv.replay(record))[-1]["red", "observation"], record["next", "red", "observation"][-1]
        )
