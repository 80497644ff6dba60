"""Before the first update, PPO's ratio over `agent_sequences` is 1."""

import pytest
import torch
from torch.distributions import Categorical
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from marlenv import Collector, League, VectorEnv, agent_sequences, step_mdp

WIDTH, ENVS, STEPS = 6, 3, 7
TASKS = {
    "leduc_holdem_v4": {},
    "hanabi_v5": {"players": 3},
    "knights_archers_zombies_v11": {"max_cycles": 10},
    "fast/tictactoe_v3": {},
}


class PlainGRU(torch.nn.Module):
    def __init__(self, input_size, hidden_size, in_key, out_key):
        super().__init__()
        self.gru = torch.nn.GRU(input_size, hidden_size, batch_first=True)

    def forward(self, agents):
        features = agents["features"]
        if "filled" in agents.keys():
            return agents.set("memory", self.gru(features, agents["hidden"][None, :, 0].contiguous())[0])
        hidden = agents.get("hidden", torch.zeros_like(features))
        memory = self.gru(features.reshape(-1, 1, WIDTH), hidden.reshape(1, -1, WIDTH))[0].reshape(hidden.shape)
        return agents.set("memory", memory).set(("next", "hidden"), memory)


KINDS = [PlainGRU, GRUModule, LSTMModule]


class Agent(torch.nn.Module):
    """A group's policy, with the recurrent module as it comes."""

    def __init__(self, kind, env, group):
        super().__init__()
        nested = (group, "observation", "observation") in env.observation_spec
        self.key = ("observation",) * (1 + nested)
        self.encoder = torch.nn.Linear(env.observation_spec[(group, *self.key)].shape[2:].numel(), WIDTH)
        self.core = kind(input_size=WIDTH, hidden_size=WIDTH, in_key="features", out_key="memory")
        self.head = torch.nn.Linear(WIDTH, env.action_spec[group, "action"].n)

    def distribution(self, agents):
        agents["features"] = self.encoder(agents[self.key].flatten(agents.ndim).float())
        logits = 5 * self.head(self.core(agents)["memory"])
        return Categorical(logits=logits.masked_fill(~agents["action_mask"], -torch.inf))

    def forward(self, agents):
        distribution = self.distribution(agents)
        agents["action"] = distribution.sample()
        return agents.set("log_prob", distribution.log_prob(agents["action"]))


@torch.no_grad()
def two_rollouts(env, policy):
    first = env.rollout(STEPS, policy, break_when_any_done=False)
    return [first, env.rollout(STEPS, policy, break_when_any_done=False, tensordict=step_mdp(first[:, -1]))]


def two_batches(asynchronous):
    frames = {"frames_per_batch": ENVS * STEPS, "total_frames": 2 * ENVS * STEPS}
    return lambda env, policy: list(Collector(env, policy, asynchronous=asynchronous, **frames))


@pytest.fixture(scope="module", params=TASKS)
def env(request):
    # Leduc is in workers, so that its envs really do get out of step.
    workers = 2 * (request.param == "leduc_holdem_v4")
    with VectorEnv(request.param, ENVS, num_workers=workers, seed=0, **TASKS[request.param]) as env:
        yield env


@pytest.mark.parametrize("in_league", [False, True], ids=["alone", "league"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_ratio_is_one(env, kind, in_league, request):
    # The ways of collecting rotate, so that each meets every task and every module, alone and in a league.
    turn = list(TASKS).index(request.node.callspec.params["env"]) + KINDS.index(kind) + in_league
    collect = [two_rollouts, two_batches(False), two_batches(True)][turn % 3]
    torch.manual_seed(0)
    env.set_seed(0)
    policy = learner = {group: Agent(kind, env, group) for group in env.group_map}
    if in_league:
        policy = League(learner, self_play=0.4, seed=1)
        policy.freeze("old")
    first, second = collect(env, policy)
    for group, agent in learner.items():
        # Whole episodes start from zeros, so they also show that the state got from one batch to the next.
        for batch, length in ((second, 3), (torch.cat([first, second], 1), 2 * STEPS)):
            sequences = agent_sequences(batch, group, length)
            with set_recurrent_mode(True):
                log_prob = agent.distribution(sequences.exclude("features", "memory")).log_prob(sequences["action"])
            ratio = (log_prob - sequences["log_prob"])[sequences["filled"]].exp()
            torch.testing.assert_close(ratio, torch.ones_like(ratio), atol=1e-4, rtol=0)
            own = batch[group, "league", "learner"] if in_league else True
            assert len(ratio) == (batch[group, "mask"] & own).sum() > 0
