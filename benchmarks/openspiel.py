"""OpenSpiel's Leduc poker as a task, beside the same game through shimmy.

python benchmarks/openspiel.py [ROUNDS]
"""

import contextlib
import statistics
import sys

import torch
from shimmy import OpenSpielCompatibilityV0
from timing import cpu_share, print_table, race

from marlenv import Collector, VectorEnv

NUM_ENVS, STEPS = 64, 16
TASKS = {
    "openspiel/leduc_poker": "openspiel/leduc_poker",
    "shimmy": lambda: OpenSpielCompatibilityV0(game_name="leduc_poker"),
}


@contextlib.contextmanager
def collecting(task):
    """A network with one hidden layer of 64 draws a legal action for each agent."""
    with VectorEnv(task, NUM_ENVS, seed=0) as env:
        size = env.observation_spec["player", "observation"].shape[-1]
        network = torch.nn.Sequential(torch.nn.Linear(size, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3))
        torch.nn.init.zeros_(network[-1].weight)  # Both contenders play uniformly.
        torch.nn.init.zeros_(network[-1].bias)

        def policy(agents):
            logits = network(agents["observation"].float()).masked_fill(~agents["action_mask"], -torch.inf)
            return agents.set("action", (logits - torch.empty_like(logits).exponential_().log()).argmax(-1))

        batches = iter(Collector(env, {"player": policy}, frames_per_batch=NUM_ENVS * STEPS))
        yield lambda count: sum(next(batches).numel() for _ in range(count))


if __name__ == "__main__":
    torch.set_num_threads(1)
    times = race({name: collecting(task) for name, task in TASKS.items()}, int(sys.argv[1]) if sys.argv[1:] else 15)
    print_table(
        f"Leduc poker with a policy and {NUM_ENVS} envs, by CPU time",
        ["task", "steps a second", "times as fast as shimmy"],
        [
            [name, f"{1e6 / statistics.median(own.cpu):,.0f}", cpu_share(times, "shimmy", name, ".2f")]
            for name, own in times.items()
        ],
    )
