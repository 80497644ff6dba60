"""Many envs on worker processes: together, by id, asynchronously, and through the loss of a worker.

python examples/many_envs.py
"""

import os
import signal

import torch

from marlenv import VectorEnv

with VectorEnv("simple_spread_v4", 8, num_workers=2, on_failure="restart", seed=0) as venv:
    data = venv.rollout(50, break_when_any_done=False)
    print(f"Together: a batch of {list(data.batch_size)} with {int(data['next', 'done'].sum())} episodes.")

    td = venv.rand_action(venv.reset())
    venv.step(td[[5, 2]])
    print(f"By id: the envs have taken {venv.get_attr('steps')} steps.")

    taken = torch.zeros(venv.num_envs, dtype=torch.int64)
    venv.send(venv.rand_action(venv.reset()))
    while (taken < 30).any():
        stepped, following = venv.recv()
        taken[stepped["env_id"]] += 1
        venv.send(venv.rand_action(following[taken[following["env_id"]] < 30]))
    print(f"Asynchronously: they have taken {taken.tolist()} steps, each at its own pace.")

    td = venv.reset()
    os.kill(venv.worker_pids[1], signal.SIGTERM)
    data = venv.rollout(10, break_when_any_done=False, tensordict=td)
    lost = data["env_id"][data["next", "failed"].squeeze(-1)]
    print(f"With a worker killed: envs {lost.tolist()} started over, and the batch is whole: {list(data.batch_size)}.")
