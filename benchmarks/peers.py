"""Other batched simulators, each in its fastest form. This runs in their own venv, which has no marlenv.

python benchmarks/peers.py PEER TASK: for each number on its input, it makes that many calls and prints the steps taken.
Each peer plays random legal actions, resets finished games, and stores nothing but its latest state.
"""

import os
import sys
import time

SCAN = 32  # Steps in one compiled call.


def scanned(start, step, envs):
    """A call that takes `SCAN` steps of `step(state, key)` inside XLA."""
    import jax

    @jax.jit
    def call(state, key):
        key, *keys = jax.random.split(key, SCAN + 1)
        return jax.lax.scan(lambda state, key: (step(state, key), None), state, jax.numpy.stack(keys))[0], key

    carried = [jax.jit(start)(jax.random.split(jax.random.key(0), envs)), jax.random.key(1)]

    def run():
        carried[:] = jax.block_until_ready(call(*carried))
        return SCAN * envs

    return run


def pgx(task, envs):
    import jax
    import pgx
    from pgx.experimental import auto_reset

    names = {"tictactoe": "tic_tac_toe", "go_9": "go_9x9", "go_19": "go_19x19"}
    env = pgx.make(names.get(task, task))
    move = jax.vmap(auto_reset(env.step, env.init), (0, 0, None))  # These games use no key.

    scramble = jax.random.bits(jax.random.key(2), (env.num_actions,)) | 1

    def step(state, key):
        # One draw for each env, scrambled for each action, is random enough and far quicker than a categorical.
        noise = jax.random.bits(key, (envs, 1)) * scramble | 1
        return move(state, (noise * state.legal_action_mask).argmax(-1), key)

    return scanned(jax.vmap(env.init), step, envs)


def jaxmarl(task, envs):
    import jax
    import jaxmarl

    env = jaxmarl.make(f"MPE_{task}_v3")

    def step(carried, key):
        moves = jax.random.randint(key, (len(env.agents), envs), 0, 5)
        actions = dict(zip(env.agents, moves, strict=True))
        observations, state, rewards, *_ = jax.vmap(env.step)(jax.random.split(key, envs), carried[1], actions)
        return observations, state, rewards  # Carried, or XLA would not compute them.

    def start(keys):
        return step(jax.vmap(env.reset)(keys), keys[0])

    return scanned(start, step, envs)


def vmas(task, envs):
    import torch
    import vmas

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)  # Its contact forces underflow, which is slow.
    agents = {"n_agents": 3} if task == "simple_spread" else {}
    env = vmas.make_env(task, envs, continuous_actions=False, seed=0, **agents)
    sizes = [int(space.n) for space in env.action_space]

    def run():
        env.reset()
        for _ in range(25):
            env.step([torch.randint(size, (envs, 1)) for size in sizes])
        return 25 * envs

    return run


def envpool(task, envs):
    import envpool
    import numpy as np

    size = task.partition("_")[2]
    env, rng = envpool.make_gymnasium(f"Go{size}x{size}-v1", num_envs=envs, num_threads=1), np.random.default_rng()
    infos = [env.reset()[1]]

    def run():
        for _ in range(SCAN):
            ranks = infos[0]["legal_action_mask"].cumsum(-1, dtype=np.int16)
            infos[0] = env.step((ranks > rng.random((envs, 1)) * ranks[:, -1:]).argmax(-1).astype(np.int32))[-1]
        return SCAN * envs

    return run


PEERS = {"Pgx": pgx, "JaxMARL": jaxmarl, "VMAS": vmas, "EnvPool": envpool}
SIZES = {"go_9": (32, 256), "go_19": (8, 64), "chess": (16, 128)}


def rate(run):
    run()
    started = time.perf_counter()
    return run() / (time.perf_counter() - started)


if __name__ == "__main__":
    name, task = sys.argv[1:]
    sizes = (8192, 32768) if name == "VMAS" else SIZES.get(task, (1024, 8192))
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some peers print as they load.
    best = max((PEERS[name](task, envs) for envs in sizes), key=rate)
    for line in sys.stdin:
        print(sum(best() for _ in range(int(line))), file=answers, flush=True)
