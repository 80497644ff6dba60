"""The other libraries that wrap PettingZoo, as contenders for `timing.race`."""

import contextlib
import functools

import bare
import contenders as play
import numpy as np
import supersuit
import torch
import torchrl.collectors
import torchrl.envs

from marlenv.interop.torchrl import LegalRandomPolicy, to_torchrl


def torchrls(task):
    """TorchRL's wrapper. It gets marlenv's groups, which are faster than its one for each AEC agent."""
    env = bare.make(task)
    groups = {}
    for agent in env.possible_agents:
        groups.setdefault(agent.rpartition("_")[0], []).append(agent)
    needs_mask = bare.TASKS[task][0] == "aec" or task == "knights_archers_zombies"
    return torchrl.envs.PettingZooWrapper(env, group_map=groups, use_mask=needs_mask, done_on_any=True)


def torchrl_serial(task, num_envs):
    return torchrl.envs.SerialEnv(num_envs, functools.partial(torchrls, task))


def torchrl_parallel(task, num_envs, processes=2, start="fork"):
    make = (
        functools.partial(torchrl_serial, task, num_envs // processes)
        if processes < num_envs
        else functools.partial(torchrls, task)
    )
    return torchrl.envs.ParallelEnv(processes, make, mp_start_method=start)


@contextlib.contextmanager
def _batches(source):
    try:
        yield play.taking(source)
    finally:
        source.shutdown()
        torch.set_num_threads(1)  # TorchRL raises it when it closes a batch of envs.


@contextlib.contextmanager
def torchrl_collector(make_env, policy, length):
    """A run takes whole batches of `length` steps."""
    env = make_env()
    frames, policy = length * env.batch_size.numel(), policy or LegalRandomPolicy(env)
    with _batches(torchrl.collectors.Collector(env, policy, frames_per_batch=frames, trust_policy=True)) as run:
        yield run


def _adapted(make_env):
    return to_torchrl(make_env())


@contextlib.contextmanager
def torchrl_workers(make_half, policy, frames, backend):
    """TorchRL's collector with the policy in two workers, to which it sends no weights.

    It gets marlenv's envs, which are faster than its own, so that only the collectors differ.
    """
    halves, options = [functools.partial(_adapted, make_half)] * 2, {"frames_per_batch": frames, "trust_policy": True}
    if backend == "ray":
        from torchrl.collectors.distributed import RayCollector

        endless = frames * 10**9  # With its default of -1, it yields nothing.
        source = RayCollector(
            halves, policy, sync=True, total_frames=endless, remote_configs={"num_cpus": 1}, **options
        )
    else:
        source = torchrl.collectors.MultiSyncCollector(halves, policy, num_threads=1, **options)
    with _batches(source) as run:
        yield run


@contextlib.contextmanager
def supersuits(task, num_envs, cpus):
    """Random actions are drawn for the whole batch at once, and nothing is stored."""
    env = bare.make(task)
    if task == "knights_archers_zombies":
        env = supersuit.black_death_v3(env)
    venv = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), num_envs, num_cpus=cpus)
    space, rng = venv.action_space, np.random.default_rng()
    venv.reset()

    def run(steps):
        for _ in range(steps):
            size = (venv.num_envs, *space.shape)
            venv.step(rng.uniform(-1, 1, size).astype(np.float32) if space.shape else rng.integers(space.n, size=size))
        return steps * num_envs

    with contextlib.closing(venv):
        yield run


@contextlib.contextmanager
def tianshou_by_id(task, num_envs, processes):
    """The same with Tianshou, which has one process for each env or none."""
    from tianshou.env import DummyVectorEnv, PettingZooEnv, SubprocVectorEnv

    factories = [lambda: PettingZooEnv(bare.make(task))] * num_envs
    venv = SubprocVectorEnv(factories, context="fork") if processes else DummyVectorEnv(factories)
    seen, rng = venv.reset()[0], np.random.default_rng()

    def run(steps):
        for _ in range(steps):
            for ids in (np.arange(0, num_envs, 2), np.arange(1, num_envs, 2)):
                legal = np.array([one["mask"] for one in seen[ids]])
                seen[ids], _, terminated, truncated, _ = venv.step((rng.random(legal.shape) + legal).argmax(1), ids)
                if len(ended := ids[terminated | truncated]):
                    seen[ended] = venv.reset(ended)[0]
        return steps * num_envs

    with contextlib.closing(venv):
        yield run
