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
from plain_env import LEARNER, Frame, Step
from plain_run import BATCHES
from processes import is_gone
from tensordict import TensorDict

from marlenv import Collector, League, VectorEnv

NUM_ENVS = 3
EVERYONE = list(range(NUM_ENVS))


class Signer(torch.nn.Module):
    """Its action is ten times its mark, plus the turns that its recurrent state has counted.

    Attributes:
        fuse: A worker's pid, and the call of a batch on which the copy there kills that worker.
    """

    def __init__(self, mark):
        super().__init__()
        self.register_buffer("mark", torch.tensor(mark))
        self.fuse, self.calls = None, 0

    def forward(self, agents):
        if self.fuse and self.fuse[0] == os.getpid():
            self.calls += 1
            if self.calls == self.fuse[1]:
                os.kill(os.getpid(), signal.SIGKILL)
        turns = agents.get("turns", torch.zeros(agents.batch_size, dtype=torch.int64))
        agents["next", "turns"] = turns + 1
        return agents.set("action", 10 * self.mark + turns)


class Rig:
    """A `VectorEnv`, and a `Collector` in it.

    Attributes:
        workers: The ids of each worker's envs.
        spare: An env of the same kind in this process, for loading states into.
        dead: The envs that stay lost.
        strikes: For each env, at least the restarts since its last good step.
        lag: The collector's, or None if the policy is in the parent.
        batches: The collector's iterator, while one is alive.
        latest: The latest input of all envs, while there is one for a rollout to go on from.
    """

    def __init__(self, task, workers, backend, **options):
        self.env = VectorEnv(task, NUM_ENVS, num_workers=workers, backend=backend, worker_timeout=60, **options)
        self.spare = VectorEnv(task, NUM_ENVS, **options)
        pids = self.env.get_attr("pid")
        self.workers = [[index for index in EVERYONE if pids[index] == pid] for pid in self.env.worker_pids]
        self.dead, self.strikes = set(), [0] * NUM_ENVS
        self.batches = self.latest = self.lag = None

    def collect(self, kind, learner, steps, lag, added=()):
        """Make a new policy and collector. A league is given the opponents of the marks in `added`."""
        self.policy, self.lag = policy_of(kind, learner, added), lag if self.workers else None
        self.batches = self.latest = None
        frames, options = NUM_ENVS * steps, {} if self.lag is None else {"policy_in_workers": True, "lag": lag}
        self.collector = Collector(
            self.env, self.policy, frames_per_batch=frames, total_frames=BATCHES * frames, **options
        )

    def ahead(self, policy, steps):
        """The batches that the collector has yet to hand out, as a plain one gets them from its state."""
        state = self.collector.state_dict(games=False)
        if not state["ahead"]:
            return ()
        reader = Collector(self.spare, policy, frames_per_batch=NUM_ENVS * steps)
        reader.load_state_dict(state)
        return tuple(map(rows_in, itertools.islice(reader, len(state["ahead"]))))

    def close(self):
        self.env.close()
        self.spare.close()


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
    assert (views[:, 0] == views[:, 1]).all(), "The agents see different games."
    frames = [Frame(*view) for view in views[:, 0].tolist()]
    failed = td.get("failed", torch.zeros(len(td), 1, dtype=torch.bool))[:, 0]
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
        after["a", "reward"][:, 0, 0].tolist(),
        after["done"][:, 0].tolist(),
        after.get("failed", torch.zeros(count, dtype=torch.bool)).flatten().tolist(),
    )
    return [Step(*fields) for fields in zip(*columns, strict=True)]


def rows_in(data):
    """The steps of each env in a rollout or a batch."""
    steps, length = steps_in(data.reshape(-1)), data.shape[1]
    return [steps[index * length : (index + 1) * length] for index in EVERYONE]
