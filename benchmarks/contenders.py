"""Ways of using marlenv, each as a context manager that yields `run(steps)` for `timing.race`.

Workers import this for the policy, and so do earlier versions of marlenv. It therefore imports no other RL library.
"""

import contextlib

import bare
import torch

import marlenv


class MLP:
    """A small greedy policy with 64 hidden units for each group. It reads at most 512 features.

    It is built for one of `bare.TASKS`, or for a class of envs.
    """

    def __init__(self, task):
        with marlenv.PettingZooEnv(bare.make(task) if task in bare.TASKS else task) as env:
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
            seen = td.get(key).flatten(-rank) if rank else td.get(key)[..., None]
            scores = layers(seen[..., ::stride].float())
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


@contextlib.contextmanager
def rollout(make_env, policy=None):
    with contextlib.closing(make_env()) as env:
        yield lambda steps: env.rollout(steps, policy, break_when_any_done=False).numel()


@contextlib.contextmanager
def going_on(make_env, steps):
    """Random rollouts that each go on from the last, so that long games reach their ends."""
    with make_env() as env:
        latest = [env.reset()]

        def run(calls):
            for _ in range(calls):
                latest[0] = marlenv.step_mdp(
                    env.rollout(steps, break_when_any_done=False, tensordict=latest[0])[..., -1]
                )
            return calls * steps * env.batch_size.numel()

        yield run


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


def taking(source):
    """A run that takes whole batches from a collector."""
    batches = iter(source)
    return lambda count: sum(next(batches).numel() for _ in range(count))


@contextlib.contextmanager
def collector(make_env, policy, length, **options):
    """A run takes whole batches of `length` steps."""
    with make_env() as env:
        yield taking(marlenv.Collector(env, policy, frames_per_batch=length * env.batch_size.numel(), **options))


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
def repeated(call, steps=1):
    """Times whole calls, each of which counts as `steps` steps."""

    def run(count):
        for _ in range(count):
            call()
        return count * steps

    yield run


@contextlib.contextmanager
def fixed_rollout(make_env, steps):
    with make_env() as env, repeated(lambda: env.rollout(steps, break_when_any_done=False)) as run:
        yield run


@contextlib.contextmanager
def expanding(make_env, count):
    """What a tree search asks for one simulation: `count` games are copied into other envs, and stepped there."""
    with make_env() as env:
        env.reset()
        parents, actions = torch.arange(count) * (env.num_envs // count), torch.randint(7, (count, 2))

        def expand():
            env.step(env.restore(env.snapshot(parents), ids=parents + 1).set(("player", "action"), actions))

        with repeated(expand, count) as run:
            yield run


def with_values(batch, group):
    for step in (batch, batch["next"]):
        step[group, "state_value"] = torch.rand(step[group, "done"].shape)
    return batch


def tool(name, make_env, group, length):
    """`EpisodeStats` or `gae`, again and again on one random batch of whole episodes."""
    with make_env() as env:
        batch = with_values(env.rollout(length, break_when_any_done=False), group)
    stats = marlenv.EpisodeStats()
    calls = {"EpisodeStats": lambda: stats(batch), "gae": lambda: marlenv.gae(batch, group, gamma=0.99, lmbda=0.95)}
    return repeated(calls[name], batch.numel())
