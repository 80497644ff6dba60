"""`WholeEpisodes`, against slices of one long rollout."""

import pickle

import pytest
import torch
from envs import Dice, knockout
from helpers import assert_same, refused, through_a_file
from in_workers import league

from marlenv import Collector, EpisodeStats, PettingZooEnv, VectorEnv, WholeEpisodes


def sliced(data, start, end):
    """The slow version: each episode whose last step lies from `start` to `end`, by env and time."""
    for row in data.reshape(-1, data.shape[-1]):
        first = None
        for step in range(end):
            first = step if row["is_init"][step] else first
            failed = "failed" in row.keys() and row["next", "failed"][step]
            if row["next", "done"][step] and step >= start and first is not None and not failed:
                yield row[first : step + 1]


def assert_holds(episodes, expected, length=None):
    assert episodes.shape == (len(expected), length or max(map(len, expected), default=0))
    for episode, steps in zip(episodes.unbind(0), expected, strict=True):
        assert episode["filled"].tolist() == [place < len(steps) for place in range(len(episode))]
        assert_same(episode[: len(steps)].exclude("filled"), steps)
        for key, padding in episode[len(steps) :].items(True, True):
            assert (padding == ("action_mask" in key)).all(), key


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 4, 30])
@pytest.mark.parametrize("length", [None, 12])
@pytest.mark.parametrize(
    "make",
    [
        lambda: (VectorEnv("tictactoe_v3", 5, seed=0), league()),
        lambda: (PettingZooEnv("tictactoe_v3", seed=0), None),
        lambda: (VectorEnv(knockout, 2, seed=0), None),
    ],
)
def test_episodes_are_whole_across_batches_and_saved_states(make, length, steps):
    env, policy = make()
    data = next(iter(Collector(env, policy, frames_per_batch=40 * env.batch_size.numel())))[..., 2:]
    whole, stats, results = WholeEpisodes(length), EpisodeStats(), []
    for start in range(0, 38, steps):
        batch = data[..., start : start + steps].clone()
        results.append((whole(batch), list(sliced(data, start, start + batch.shape[-1]))))
        assert results[-1][0]["filled"].sum(1).tolist() == stats(batch)["length"].tolist()
        batch.zero_()
        if start % 3 == 0:
            state, whole = through_a_file(whole.state_dict()), WholeEpisodes(length)
            whole.load_state_dict(state)
    for episodes, expected in results:
        assert_holds(episodes, expected, length)
    assert sum(len(expected) for _, expected in results) > 2


def test_episodes_that_failed_or_lack_steps_are_left_out(tmp_path):
    env = VectorEnv([Dice, lambda: Dice("raise", 4, tmp_path / "struck")], 2, on_failure="restart", seed=0)
    data, whole = env.rollout(20, break_when_any_done=False), WholeEpisodes()
    assert_holds(whole(data[:, :7]), list(sliced(data, 0, 7)))
    whole.reset()
    after_a_gap = whole(data[:, 8:])
    assert_holds(after_a_gap, list(sliced(data[:, 8:], 0, 12)))
    assert after_a_gap["env_id"][:, 0].tolist() == [0, 0, 1, 1]


def test_a_key_that_comes_late_is_zero_before_and_only_steps_under_way_are_kept():
    data, whole = VectorEnv(Dice, 2, seed=0).rollout(1002, break_when_any_done=False), WholeEpisodes()
    whole(data[:, :997])
    assert len(pickle.dumps(whole.state_dict())) < data.bytes() / 4
    late = data[:, 997:].set("value", torch.ones(2, 5, dtype=torch.bfloat16))
    assert whole(late)["value"].tolist() == [[0, 0, 1, 1, 1]] * 2
    with refused(ValueError, "another task", "reset()"):
        whole(VectorEnv(Dice, 2).rollout(2).set("value", torch.ones(2, 2)))


def test_large_results_stay_valid_after_later_ones():
    whole = WholeEpisodes()
    batches = list(Collector(VectorEnv("fast/simple_spread_v4", 64, seed=0), frames_per_batch=1600, total_frames=8000))
    for episodes, batch in zip([whole(batch)["agent", "observation"] for batch in batches], batches, strict=True):
        assert torch.equal(episodes, batch["agent", "observation"])


@pytest.mark.parametrize(("steps", "words"), [(4, "already has 4"), (5, "has 5")])
def test_a_longer_episode_is_an_error(steps, words):
    with refused(ValueError, "env 0", words, "length=3"):
        WholeEpisodes(3)(PettingZooEnv(Dice).rollout(steps))
