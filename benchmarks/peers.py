"""Other batched simulators, each in its fastest form. They run in a venv of their own, which has no marlenv.

Each resets finished games. In random play it stores nothing but its latest state, and with an MLP it keeps every step.
"""

import contextlib
import time

SCAN = 32  # Steps in one compiled call.
HIDDEN = 64


def scanned(start, step, envs, weights):
    """A call that takes `SCAN` steps inside XLA. `step(state, key, weights)` gives the next state, and what to keep."""
    import jax

    @jax.jit
    def call(state, key, weights):
        keys = jax.random.split(key, SCAN + 1)
        state, kept = jax.lax.scan(lambda state, key: step(state, key, weights), state, keys[1:])
        return state, keys[0], kept if weights else None

    first = jax.jit(start)(jax.random.split(jax.random.key(0), envs))
    first = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), first)  # Weak types would compile the call twice.
    carried = [first, jax.random.key(1)]

    def run():
        carried[:] = jax.block_until_ready(call(*carried, weights))[:2]
        return SCAN * envs

    return run


def mlp_weights(inputs, outputs):
    import jax

    shapes = [(inputs, HIDDEN), (HIDDEN,), (HIDDEN, outputs), (outputs,)]
    return [0.1 * jax.random.normal(jax.random.key(index), shape) for index, shape in enumerate(shapes)]


def choose(key, weights, seen, legal):
    """A legal action for each row: the best of the MLP's noisy scores, as in `contenders.MLP`, or a random one."""
    import jax
    import jax.numpy as jnp

    # One draw for each row, scrambled for each action, is random enough and far quicker than a categorical.
    scramble = jax.random.bits(jax.random.key(2), legal.shape[-1:]) | 1
    noise = jax.random.bits(key, (len(seen), 1)) * scramble | 1
    if not weights:
        return (noise * legal).argmax(-1)
    hidden = jnp.tanh(seen.reshape(len(seen), -1).astype(jnp.float32) @ weights[0] + weights[1])
    return jnp.where(legal, hidden @ weights[2] + weights[3] + noise * 2.0**-32, -jnp.inf).argmax(-1)


def sample(key, weights, seen, legal):
    """A draw from the softmax of an MLP with ReLUs, as the actor in `turns.py` has, and its log-probability."""
    import jax
    import jax.numpy as jnp

    hidden = seen.reshape(len(seen), -1).astype(jnp.float32)
    for weight, bias in weights[:-1]:
        hidden = jax.nn.relu(hidden @ weight + bias)
    logits = jnp.where(legal, hidden @ weights[-1][0] + weights[-1][1], -jnp.inf)
    log_probs = jax.nn.log_softmax(logits)
    sums = jnp.exp(log_probs).cumsum(-1)  # One number for each row is quicker than `jax.random.categorical`.
    action = (sums > jax.random.uniform(key, (len(seen), 1)) * sums[:, -1:]).argmax(-1)
    return action, jnp.take_along_axis(log_probs, action[:, None], -1)


def pgx(task, envs, mlp=False, width=None):
    """It observes only the player to move, so its MLP gets half as many rows as a `Collector`'s.

    With a `width`, it samples from an MLP with two hidden layers of so many units.
    """
    import itertools
    import math

    import jax
    import pgx
    from pgx.experimental import auto_reset

    names = {"tictactoe": "tic_tac_toe", "go_9": "go_9x9", "go_19": "go_19x19"}
    env = pgx.make(names.get(task, task))
    deals = task == "leduc_holdem"  # The other games use no key.
    move = jax.vmap(auto_reset(env.step, env.init), (0, 0, 0 if deals else None))

    def step(state, key, weights):
        shown = key, weights, state.observation, state.legal_action_mask
        action, *log_prob = sample(*shown) if width else [choose(*shown)]
        after = move(state, action, jax.random.split(key, envs) if deals else key)
        before = state.observation, state.legal_action_mask, state.current_player
        return after, (*before, action, *log_prob, after.rewards, after.terminated)

    weights = mlp_weights(math.prod(env.observation_shape), env.num_actions) if mlp else None
    if width:
        layers = itertools.pairwise([math.prod(env.observation_shape), width, width, env.num_actions])
        draw = jax.nn.initializers.lecun_uniform()
        weights = [(draw(jax.random.key(shape[0]), shape), jax.numpy.zeros(shape[1])) for shape in layers]
    return scanned(jax.vmap(env.init), step, envs, weights)


def jaxmarl(task, envs, mlp=False):
    """Its own `step` computes a reset on every step. All games end together, so this resets only when they have."""
    import jax
    import jax.numpy as jnp
    import jaxmarl

    if task == "hanabi":
        return jaxmarl_hanabi(envs, mlp)
    env = jaxmarl.make(f"MPE_{task}_v3")

    def start(keys):
        return *jax.vmap(env.reset)(keys), jnp.zeros((len(env.agents), envs))

    def step(carried, key, weights):
        seen, state, _ = carried  # The observations and rewards are carried, or XLA would not compute them.
        if weights:
            moves = choose(key, weights, jnp.concatenate(list(seen.values())), jnp.ones(5, bool)).reshape(-1, envs)
        else:
            moves = jax.random.randint(key, (len(env.agents), envs), 0, 5)
        keys, actions = jax.random.split(key, envs), dict(zip(env.agents, moves, strict=True))
        observations, state, rewards, done, _ = jax.vmap(env.step_env)(keys, state, actions)
        rewards = jnp.stack(list(rewards.values()), dtype=jnp.float32)
        following = jax.lax.cond(done["__all__"][0], lambda: jax.vmap(env.reset)(keys), lambda: (observations, state))
        return (*following, rewards), (seen, moves, rewards, done["__all__"])

    return scanned(start, step, envs, mlp_weights(*env.observation_space(env.agents[0]).shape, 5) if mlp else None)


def jaxmarl_hanabi(envs, mlp):
    """Its own `step` deals and observes a new game on every step. This deals one, but observes only once."""
    import jax
    import jax.numpy as jnp
    import jaxmarl

    env = jaxmarl.make("hanabi")

    def shown(seen, state):
        legal = env.get_legal_moves(state)
        return *(jnp.stack([part[agent] for agent in env.agents]) for part in (seen, legal)), state

    def play(key, state, moves):
        seat = state.cur_player_idx.argmax()
        after, reward = env.step_game(state, seat, move := moves[state.seat_order[seat]])
        done = env.terminal(after)
        after = jax.tree.map(lambda new, old: jnp.where(done, new, old), env.reset_game(key), after)
        return shown(env.get_obs(after, state, move), after), jnp.float32(reward), done

    def start(keys):
        return *jax.vmap(lambda key: shown(*env.reset(key)))(keys), jnp.zeros(envs)

    def step(carried, key, weights):
        seen, legal, state, _ = carried
        rows = seen.reshape(2 * envs, -1)[:, ::2]  # As many features as `contenders.MLP` reads.
        moves = choose(key, weights, rows, legal.reshape(2 * envs, -1) > 0).reshape(envs, 2)
        following, reward, done = jax.vmap(play)(jax.random.split(key, envs), state, moves)
        return (*following, reward), (seen, legal, moves, reward, done)

    return scanned(start, step, envs, mlp_weights(-(-env.obs_size // 2), env.num_moves) if mlp else None)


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
SIZES = {"go_9": (32, 256), "go_19": (8, 64), "chess": (16, 128), "hanabi": (64, 512)}


def rate(run):
    run()
    started = time.perf_counter()
    return run() / (time.perf_counter() - started)


def calling(call):
    return contextlib.nullcontext(lambda count: sum(call() for _ in range(count)))


def at_random(name, task):
    """Random legal play, at the better of two batch sizes."""
    sizes = (8192, 32768) if name == "VMAS" else SIZES.get(task, (1024, 8192))
    return calling(max((PEERS[name](task, envs) for envs in sizes), key=rate))


def with_mlp(name, task, envs):
    return calling(PEERS[name](task, envs, mlp=True))


def pgx_sampling(task, envs, width):
    return calling(pgx(task, envs, width=width))
