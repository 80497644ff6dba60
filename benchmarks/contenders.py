"""marlenv and its peers, each as a context manager that yields `run(steps)` for `timing.race`."""

import contextlib
import functools

import bare
import numpy as np
import supersuit
import torch
import torchrl.collectors
import torchrl.envs

import marlenv
from marlenv.interop.torchrl import LegalRandomPolicy


class MLP:
    """A small greedy policy with 64 hidden units for each group. It reads at most 512 features."""

    def __init__(self, task):
        with marlenv.PettingZooEnv(bare.make(task)) as env:
            self.groups = {group: self.network(env, group) for group in env.group_map}

    @staticmethod
    def network(env, group):
        nested = (group, "observation", "observation")
        key = nested if nested in env.observation_spec else nested[:2]
        shape, action = env.observation_spec[key].shape[1:], env.action_spec[group, "action"]
        stride, discrete = -(-shape.numel() // 512), not action.dtype.is_floating_point
        inputs, outputs = len(range(0, shape.numel(), stride)), action.n if discrete else action.shape[-1]
        layers = torch.nn.Sequential(torch.nn.Linear(inputs, 64), torch.nn.Tanh(), torch.nn.Linear(64, outputs))
        return key, len(shape), stride, discrete, layers.requires_grad_(False)

    def __call__(self, td):
        for group, (key, rank, stride, discrete, layers) in self.groups.items():
            scores = layers(td.get(key).flatten(-rank)[..., ::stride].float())
            if discrete:
                scores = scores + torch.rand_like(scores)
                legal = td.get((group, "action_mask"), None)
                scores = scores if legal is None else scores.masked_fill(~legal, -torch.inf)
            td.set((group, "action"), scores.argmax(-1) if discrete else scores.tanh())
        return td


def ours(task, num_envs=0, workers=0, *, twin=False, **options):
    _, name, arguments = bare.TASKS[task]
    if twin:
        name = f"fast/{name.partition('/')[2]}"
    if num_envs:
        return marlenv.VectorEnv(name, num_envs, num_workers=workers, **arguments, **options)
    return marlenv.PettingZooEnv(name, **arguments, **options)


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
def rollout(make_env, policy=None):
    with contextlib.closing(make_env()) as env:
        yield lambda steps: env.rollout(steps, policy, break_when_any_done=False).numel()


@contextlib.contextmanager
def step_loop(make_env):
    with contextlib.closing(make_env()) as env:
        td = env.reset()

        def run(steps):
            nonlocal td
            for _ in range(steps):
                _, td = env.step_and_maybe_reset(env.rand_action(td))
            return steps * env.batch_size.numel()

        yield run


@contextlib.contextmanager
def collector(make_env, policy, length):
    """Marlenv's collector for its envs and TorchRL's for theirs. A run takes whole batches of `length` steps."""
    env = make_env()
    frames = length * env.batch_size.numel()
    if isinstance(env, marlenv.EnvBase):
        source, close = marlenv.Collector(env, policy, frames_per_batch=frames), env.close
    else:
        source = torchrl.collectors.Collector(
            env, policy or LegalRandomPolicy(env), frames_per_batch=frames, trust_policy=True
        )
        close = source.shutdown
    batches = iter(source)
    try:
        yield lambda count: sum(next(batches).numel() for _ in range(count))
    finally:
        close()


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
def ours_by_id(task, num_envs, workers):
    """Steps the even envs, then the odd ones. Only the acting agent is observed, as in Tianshou."""
    with ours(task, num_envs, workers, observe="acting") as env:
        td = env.reset()
        halves = [td[0::2].clone(), td[1::2].clone()]

        def run(steps):
            for _ in range(steps):
                halves[:] = [env.step_and_maybe_reset(env.rand_action(half))[1] for half in halves]
            return steps * num_envs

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


@contextlib.contextmanager
def send_loop(make_env):
    with make_env() as env:
        env.send(env.rand_action(env.reset()))

        def run(steps):
            env.send(env.rand_action(env.recv()[1]))  # Those that finished between runs do not count.
            taken = 0
            while taken < steps * env.num_envs:
                _, following = env.recv()
                env.send(env.rand_action(following))
                taken += len(following)
            return taken

        yield run


@contextlib.contextmanager
def repeated(call):
    """Times whole calls instead of steps."""

    def run(count):
        for _ in range(count):
            call()
        return count

    yield run


@contextlib.contextmanager
def fixed_rollout(make_env, steps):
    with make_env() as env, repeated(lambda: env.rollout(steps, break_when_any_done=False)) as run:
        yield run
