"""The real things that the machine drives, and their data in the model's terms."""

import contextlib
import io
import itertools
import os
import signal

import numpy as np
import psutil
import torch
from helpers import eventually
from plain_env import LEARNER, Frame, Step, expect
from plain_run import BATCHES
from processes import is_gone
from telltales import BatchedTelltale
from tensordict import TensorDict

from marlenv import Collector, League, VectorEnv

NUM_ENVS = 3
EVERYONE = list(range(NUM_ENVS))


def set_alarm(calls, number):
    """Have this process get a signal after that many calls of any `Signer`s, or never if `calls` is 0.

    They count together, since a league calls only those whose agents act. The count lies in the environment, because
    a worker's classes and globals are overwritten with the parent's.
    """
    os.environ[f"SIGNER_ALARM_{os.getpid()}"] = f"{calls} {number:d}"


class Signer(torch.nn.Module):
    """Its action is ten times its mark, plus the turns that its recurrent state has counted.

    Attributes:
        fuse: A worker's pid, and the call of a batch on which the copies there kill that worker.
    """

    def __init__(self, mark):
        super().__init__()
        self.register_buffer("mark", torch.tensor(mark))
        self.fuse = None

    def __setstate__(self, state):
        super().__setstate__(state)
        if self.fuse and self.fuse[0] == os.getpid():
            set_alarm(self.fuse[1], signal.SIGKILL)

    def forward(self, agents):
        calls, number = map(int, os.environ.get(f"SIGNER_ALARM_{os.getpid()}", "0 0").split())
        if calls:
            set_alarm(calls - 1, number)
            if calls == 1 and number == signal.SIGINT:  # A test runner may have it ignored.
                raise KeyboardInterrupt
            if calls == 1:
                os.kill(os.getpid(), number)
        turns = agents.get("turns", torch.zeros(agents.batch_size, dtype=torch.int64))
        agents["next", "turns"] = turns + 1
        return agents.set("action", 10 * self.mark + turns)


class Rig:
    """A `VectorEnv`, and a `Collector` in it.

    Attributes:
        workers: The ids of each worker's envs.
        reader: An env of the same kind in this process, for loading states into.
        collectors: How many the env has had.
        dead: The envs that stay lost.
        strikes: For each env, at least the restarts since its last good step.
        lag: The collector's, or None if the policy is in the parent.
        batches: The collector's iterator, while one is alive.
        latest: The latest input of all envs, while there is one for a rollout to go on from.
    """

    def __init__(self, task, workers, backend, **options):
        self.env = VectorEnv(task, NUM_ENVS, num_workers=workers, backend=backend, worker_timeout=60, **options)
        self.reader = VectorEnv(task, NUM_ENVS, **options)
        assert task is BatchedTelltale or self.env.get_attr("view") == [None] * NUM_ENVS, (
            "More than the spare was played."
        )
        assert task is BatchedTelltale or ("a", "info", "time") in self.env.observation_spec.keys(True)
        pids = self.env.get_attr("pid")
        self.workers = [[index for index in EVERYONE if pids[index] == pid] for pid in self.env.worker_pids]
        self.dead, self.strikes, self.collectors = set(), [0] * NUM_ENVS, 0
        self.batches = self.latest = self.lag = None

    def collect(self, kind, learner, steps, lag, added=()):
        """Make a new policy and collector. A league is given the opponents of the marks in `added`."""
        self.policy, self.lag = policy_of(kind, learner, added), lag if self.workers else None
        self.replace_collector(steps)

    def replace_collector(self, steps):
        self.batches, self.latest, self.collectors = None, None, self.collectors + 1
        frames, options = NUM_ENVS * steps, {} if self.lag is None else {"policy_in_workers": True, "lag": self.lag}
        self.collector = Collector(
            self.env, self.policy, frames_per_batch=frames, total_frames=BATCHES * frames, **options
        )

    def ahead(self, policy, steps):
        """The batches that the collector has yet to hand out, as a plain one gets them from its state."""
        state = self.collector.state_dict(games=False)
        if not state["ahead"]:
            return ()
        collector = Collector(self.reader, policy, frames_per_batch=NUM_ENVS * steps)
        collector.load_state_dict(state)
        return tuple(map(rows_in, itertools.islice(collector, len(state["ahead"]))))

    def foreign_state(self, policy, steps):
        """The state of another run, with other games, settings and seeds."""
        self.reader.set_attr("handicap", 9)
        self.reader.set_seed(999)
        collector = Collector(self.reader, policy, frames_per_batch=NUM_ENVS * steps)
        next(iter(collector))
        self.reader.reset(seed=998)
        return collector.state_dict()

    def other_infos(self):
        infos = self.env.other_infos()
        assert all((info.agent, info.key) == ("a_0", "note") for info in infos)
        return [(info.env_id, info.step, info.value) for info in infos]

    def close(self):
        self.env.close()
        self.reader.close()


def policy_of(kind, learner, added=()):
    policy = {"random": None, "module": {"a": learner}, "league": League(learner, seed=0)}[kind]
    for mark in added:
        policy.add(str(mark), Signer(mark))
    return policy


def kill(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()
    assert eventually(lambda: is_gone(pid))


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def with_actions(ids, actions):
    return TensorDict({"env_id": torch.tensor(ids), ("a", "action"): torch.tensor(actions)}, [len(ids)])


def frames_in(td):
    """The frame of each row of an input."""
    views = td["a", "observation"].long()
    frames = [Frame(*view) for view in views[:, 0].tolist()]
    failed = td.get("failed", torch.zeros(len(td), 1, dtype=torch.bool))[:, 0]
    seeing = views.any(-1)
    assert torch.equal(views, views[:, :1] * seeing[..., None]), "The agents see different games."
    flags = zip(
        *(one.tolist() for one in (seeing, td["a", "alive"], td["a", "mask"], td["a", "terminated"][..., 0])),
        strict=True,
    )
    for frame, shown in itertools.compress(zip(frames, flags, strict=True), (~failed).tolist()):
        expected = frame.seeing, frame.alive, frame.acting, frame.terminated
        expect(f"Who sees, is alive, acts and is terminated in {frame}", expected, tuple(map(tuple, shown)))
    if ("a", "info", "time") in td.keys(True):
        assert torch.equal(td["a", "info", "time"][~failed, 0].long(), views[~failed, 0, 0])
    assert torch.equal(td["episode_step"], views[:, 0, 0] + failed)
    for seed, frame in zip(td["episode_seed"].tolist(), frames, strict=True):
        assert seed == -1 or np.random.default_rng(seed).integers(2**31) == frame.deal
    if "reward" not in td["a"].keys():
        assert td["is_init"][:, 0].tolist() == [frame.time == 0 for frame in frames]
    return frames


def steps_in(td):
    """The step of each row."""
    after, count = td["next"], len(td)
    lineups = td.get(("a", "league", "policy"), torch.full((count, 2), LEARNER))
    columns = (
        frames_in(td) if "is_init" in td.keys() else [None] * count,
        map(tuple, lineups.tolist()),
        map(tuple, td["a", "action"].tolist()),
        frames_in(after),
        map(tuple, after["a", "reward"][..., 0].tolist()),
        after["done"][:, 0].tolist(),
        after.get("failed", torch.zeros(count, dtype=torch.bool)).flatten().tolist(),
    )
    return [Step(*fields) for fields in zip(*columns, strict=True)]


def ends_in(table):
    """The last frame of each episode of each env in an evaluation."""
    ends, ids = [Frame(*view) for view in table["a", "observation"][:, 0].long().tolist()], table["env_id"].tolist()
    shown = list(map(tuple, table["a", "return"].reshape(-1, 2).tolist()))
    expect("The returns", [end.returns for end in ends], shown)
    return [[end for end, own in zip(ends, ids, strict=True) if own == index] for index in EVERYONE]


def rows_in(data):
    """The steps of each env in a rollout or a batch."""
    steps, length = steps_in(data.reshape(-1)), data.shape[1]
    return [steps[index * length : (index + 1) * length] for index in EVERYONE]
