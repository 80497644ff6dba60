"""Loading runs no code from a file, unless the file is trusted."""

import collections
import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from batched_envs import Clock
from envs import Paid
from helpers import assert_same, refused, through_a_file

from marlenv import Collector, Snapshot, VectorEnv
from marlenv.collect.saving.format import stamp

both_kinds = pytest.mark.parametrize("task", [Clock, Paid])


class Marker:
    """Makes an empty file whenever it is unpickled or copied."""

    def __init__(self, path):
        self.path = str(path)

    def __setstate__(self, state):
        vars(self).update(state)
        Path(self.path).touch()


class InStorage:
    """Pickles as a tensor's storage does, which torch reads with no restriction."""

    def __init__(self, marker):
        torch.save(marker, file := io.BytesIO(), _use_new_zipfile_serialization=False)
        self.data = file.getvalue()

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.data,)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "marker"


def give(env, how, value):
    if how == "set_attr":
        env.set_attr("bonus", 2.0), env.set_attr("notes" if env._driver.layout.env_spec.batched else "metadata", value)
    else:
        env.set_options({"extra": value})


@pytest.mark.parametrize("hide", [lambda one: one, lambda one: np.array([1, one]), InStorage])
@pytest.mark.parametrize(
    ("task", "how"), [(Clock, "set_attr"), (Clock, "options"), (Paid, "set_attr"), (Paid, "options")]
)
def test_a_state_from_a_file_needs_trust_and_its_refusal_changes_nothing(task, how, hide, path):
    give(env := VectorEnv(task, 2), how, {"level": hide(Marker(path))})
    next(iter(collector := Collector(env, frames_per_batch=4)))
    state = through_a_file(collector.state_dict())
    one, untouched = (Collector(VectorEnv(task, 2, seed=1), frames_per_batch=4) for _ in "12")
    next(iter(one)), next(iter(untouched)), path.unlink(missing_ok=True)
    for games in True, False:
        with refused(ValueError, "trusted=True"):
            one.load_state_dict(state, games=games)
    assert not path.exists()
    assert_same(next(iter(one)), next(iter(untouched)))
    one.load_state_dict(state, trusted=True)
    assert path.exists()
    assert_same(next(iter(one)), next(iter(collector)))


@pytest.mark.slow
def test_what_this_process_made_needs_no_trust_and_lends_none_to_a_file(path):
    with VectorEnv(Paid, 2, num_workers=1) as env:
        td = env.reset(options={"extra": Marker(path)})
        own, collector = env.snapshot(), Collector(env, frames_per_batch=2)
        for snapshot in own, own[:], copy.deepcopy(own), Snapshot.cat([own[0], copy.copy(own)[1]]):
            assert_same(env.restore(snapshot), td)
        collector.load_state_dict(copy.deepcopy(collector.state_dict()))
        loaded = through_a_file(own)
        assert_same(env.restore(loaded, trusted=True), td)
        assert_same(env.restore(env.snapshot()), td)
        path.unlink()
        for snapshot in loaded, loaded[0], copy.deepcopy(loaded), Snapshot.cat([own[0], loaded[1]]):
            with refused(ValueError, "trusted=True", "Marker"):
                env.restore(snapshot)
        assert not path.exists()


def test_games_without_a_column_of_settings_as_in_format_1_are_joined_without_running_code(path):
    (env := VectorEnv(Paid, 2)).set_attr("bonus", 5.0)
    env.reset(options={"extra": Marker(path)})
    old, fields = Snapshot(), through_a_file(env.snapshot(0))._state
    del fields["entries"][("settings",)]
    old._state = stamp("Snapshot", {"env": fields["env"], "entries": fields["entries"]})
    joined, other = through_a_file(Snapshot.cat([old, env.snapshot(1)])), VectorEnv(Paid, 2)
    path.unlink()
    Snapshot.cat([old, old])
    with refused(ValueError, "trusted=True"):
        other.restore(joined)
    assert not path.exists()
    other.restore(joined, trusted=True)
    assert copy.copy(other).get_attr("bonus") == [5, 5]


PLAIN = [
    [None, True, 2**70, 1.5, 2j, "a", b"", bytearray(b"b"), range(3), slice(2), {1}, frozenset({2}), {(1, 2): ()}],
    [collections.OrderedDict(a=1), collections.Counter("aab"), collections.deque([1], 3)],
    [np.float32(2), np.bool_(True), np.str_("a"), np.datetime64("2020-01-02"), np.dtype("u2")],
    [np.eye(2), np.eye(4)[::2, ::2], np.ones((2, 3), ">i4").T, np.array(["ab"]), np.zeros(0), np.array([3], "m8[s]")],
    [np.array([{"a": np.ones(2)}, None]), np.ones(2, [("x", "f4", (2,)), ("y", "i1")]), np.array(3)],
    [torch.eye(2)[0], torch.ones(2).bfloat16(), torch.nn.Parameter(torch.ones(1)), torch.Size([2]), torch.int8],
    [torch.nn.Linear(1, 1).state_dict(), torch.device("cpu")],
]


@pytest.mark.parametrize("value", PLAIN)
def test_plain_data_arrays_and_tensors_need_no_trust(value):
    env, other = VectorEnv(Clock, 2), VectorEnv(Clock, 2)
    env.set_attr("notes", value), env.reset()
    other.restore(through_a_file(env.snapshot()))
    loaded = other.get_attr("notes")[0]
    assert repr(loaded) == repr(value)
    assert list(map(type, loaded)) == list(map(type, value))


def test_a_file_cannot_pass_for_a_checked_snapshot():
    (env := VectorEnv(Clock, 2)).reset()
    (snapshot := Snapshot()).__setstate__({"_games": env.snapshot()._games})
    with refused(ValueError, "cut short"):
        env.restore(snapshot)


@both_kinds
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_an_env_keeps_its_settings(task, copied):
    with VectorEnv(task, 2) as env:
        env.set_attr("bonus", 100.0), env.set_attr("level", 20.0, ids=1), env.set_options({"gift": 3}, ids=1)
    rewards = copied(copied(env)).rollout(2)["next", "a", "reward"]
    assert [row.unique().tolist() for row in rewards] == [[100], [123]]
