"""Tree search on Connect Four: the AlphaZero example beside mctx. The peers' venv imports this, and has no marlenv."""

import contextlib
import os
import sys

from peers import calling
from remote import LOOPBACK, ROOT, Remote
from timing import one_core, print_table, race, rate, speedup

SIMULATIONS = 32


@contextlib.contextmanager
def ours(roots):
    sys.path.append(str(ROOT / "examples"))
    from alphazero_connect_four import TASK, Network, Search

    import marlenv

    with marlenv.VectorEnv(TASK, roots, observe="acting") as env:
        env.reset()
        tree_search, games = Search(TASK, Network(), roots, SIMULATIONS), env.snapshot()

    def run():
        tree_search(games)
        return roots * SIMULATIONS

    with tree_search.nodes, calling(run) as contender:
        yield contender


def mctx_on_pgx(roots):
    """Mctx's PUCT search as one compiled call, with a network of the example's layers."""
    import jax
    import jax.numpy as jnp
    import mctx
    import pgx

    env, shapes = pgx.make("connect_four"), [(32, 64), (12 * 64, 128), (128, 128), (128, 8)]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    weights = [
        (jax.random.normal(key, shape) / (3 * shape[0]) ** 0.5, jnp.zeros(shape[1]))
        for key, shape in zip(keys, shapes, strict=True)
    ]

    def network(weights, state):
        board = state.observation.astype(jnp.float32)
        windows = [board[:, row : row + 4, column : column + 4] for row in range(3) for column in range(4)]
        hidden = jnp.stack(windows, 1)
        for matrix, bias in weights:
            output = (hidden.reshape(-1, len(matrix)) @ matrix + bias).reshape(roots, -1)
            hidden = jax.nn.relu(output)
        return jnp.where(state.legal_action_mask, output[:, :-1], -1e4), jnp.tanh(output[:, -1])

    def expand(weights, key, action, state):
        after = jax.vmap(env.step)(state, action)
        reward, going = after.rewards[jnp.arange(roots), state.current_player], 1.0 - after.terminated
        logits, value = network(weights, after)
        return mctx.RecurrentFnOutput(reward=reward, discount=-going, prior_logits=logits, value=value * going), after

    @jax.jit
    def tree_search(weights, state):
        logits, value = network(weights, state)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
        return mctx.muzero_policy(weights, keys[0], root, expand, SIMULATIONS).action_weights

    state = jax.jit(jax.vmap(env.init))(jax.random.split(keys[0], roots))
    return calling(lambda: len(jax.block_until_ready(tree_search(weights, state))) * SIMULATIONS)


def search(args):
    """Simulations a second on one core. It needs `PEERS_PYTHON` for mctx."""
    rows = []
    with one_core(), contextlib.ExitStack() as stack:
        python = os.environ.get("PEERS_PYTHON")
        peer = python and stack.enter_context(Remote((LOOPBACK, python)))
        for roots in (128, 512):
            rivals = {"mctx": peer.contender(mctx_on_pgx, roots)} if peer else {}
            times = race({"ours": ours(roots)} | rivals, args.rounds, 0.5)
            rows.append([roots, rate(times, "ours"), rate(times, "mctx"), speedup(times, "ours", "mctx")])
    print_table("Tree search", ["roots", "simulations a second", "mctx on Pgx", "times as fast"], rows)
