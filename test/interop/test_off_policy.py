"""The manual's code and advice for off-policy learning with TorchRL, against bare PettingZoo."""

import numpy as np
import pytest
import supersuit
import torch
import torchrl.collectors
from envs import PAIR, Together
from helpers import ROOT, flat, refused, returns, snippets
from pettingzoo.utils import BaseParallelWrapper
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Bounded, Categorical, LazyTensorStorage, MultiStep, SliceSampler, TensorDictReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule

from marlenv import (
    AgentTransitions,
    Collector,
    EpisodeStats,
    League,
    MarlGroupMapType,
    PettingZooEnv,
    VectorEnv,
    WholeEpisodes,
)
from marlenv.interop.torchrl import to_torchrl

GAMMA = 0.99
STORIES = {
    "time limit": {"events": {2: {"agent_0": "terminate"}, 4: {"agent_2": "truncate"}}},
    "all die": {"events": {1: {"agent_1": "terminate"}, 3: {"agent_0": "terminate"}, 5: {"agent_2": "terminate"}}},
    "one joins": {"events": {2: {"agent_2": "join"}, 6: {"agent_0": "terminate"}}, "absent": ["agent_2"]},
}


class Squad(Together):
    """Pays everyone, dead or not, one reward that depends on the actions. One action is illegal on each step."""

    state_space = PAIR

    def __init__(self, **story):
        super().__init__(
            ["agent_0", "agent_1", "agent_2"],
            length=6,
            see=lambda agent, t: np.float32([t / 4, int(agent[-1]) + 1]),
            tell=lambda agent, t: {"action_mask": np.int8(np.arange(3) != (t + int(agent[-1])) % 3)},
            **story,
        )

    def state(self):
        return np.float32([self.t / 4, len(self.agents)])

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, dict.fromkeys(self.possible_agents, 1.0 + sum(actions.values())), *rest


def run_recipe(story):
    """The names that the page's QMIX blocks leave, when they play a `Squad`."""
    torch.manual_seed(0)
    (first, *blocks), names = (code for code, _ in snippets(ROOT / "docs/torchrl.md")[1:5]), {}
    exec(first, names)
    names["env"] = VectorEnv(Squad, 4, return_state=True, seed=0, **story)
    exec("\n".join(blocks), names)
    return names


def play_bare(story, actions, linear, mix):
    """Each step's reward, the team's value of its actions, and the best value after it."""
    game, steps = Squad(**story), []

    def team_value(observations, choose):
        own = torch.zeros(3, 1)
        for agent, observation in observations.items():
            own[int(agent[-1])] = choose(agent, linear(torch.from_numpy(observation)))
        return mix(own, torch.from_numpy(game.state())).item()

    observations, infos = game.reset()
    while game.agents:
        moves = {agent: int(actions[game.t, int(agent[-1])]) for agent in game.agents}
        assert all(infos[agent]["action_mask"][move] for agent, move in moves.items())
        value = team_value({agent: observations[agent] for agent in moves}, lambda agent, q: q[moves[agent]])  # noqa: B023
        observations, rewards, terminated, _, infos = game.step(moves)
        going_on = {agent: observations[agent] for agent in game.agents or observations if not terminated[agent]}
        best = team_value(going_on, lambda agent, q: q[infos[agent]["action_mask"] == 1].max())  # noqa: B023
        steps.append((rewards["agent_0"], value, best if going_on else 0))
    return steps


@pytest.mark.parametrize("story", STORIES.values(), ids=STORIES)
@torch.no_grad()
def test_the_qmix_recipe_has_the_errors_of_a_bare_loop_with_deaths(story):
    with torch.enable_grad():
        names = run_recipe(story)
    loss, episodes = names["loss"], names["buffer"][:3]
    loss.target_local_value_network_params.update_(loss.local_value_network_params.data)
    loss.target_mixer_network_params.update_(loss.mixer_network_params.data)
    bare = [play_bare(story, one["agent", "action"], names["network"][0].module, names["mix"]) for one in episodes]
    multi_step = MultiStep(gamma=GAMMA, n_steps=3)
    multi_step.done_keys = ()
    for ahead, data in ((1, episodes), (3, multi_step(episodes))):
        errors = []
        for steps in bare:
            for t, (_, value, _) in enumerate(steps):
                rewards, _, bests = zip(*steps[t : t + ahead], strict=True)
                errors.append(value - sum(GAMMA**k * amount for k, amount in enumerate([*rewards, bests[-1]])))
        loss(real := data[data["filled"]])
        assert real["td_error"].sqrt().flatten().tolist() == pytest.approx(np.abs(errors), abs=1e-4)


def test_a_rollout_that_is_mapped_from_disk_gives_the_same_turns(tmp_path):
    data = VectorEnv("tictactoe_v3", 4, seed=0).rollout(20, break_when_any_done=False)
    data.memmap(tmp_path)
    turns, expected = (AgentTransitions("player")(one) for one in (TensorDict.load_memmap(tmp_path), data))
    assert len(turns) == 77
    assert (turns == expected).all()


def test_the_multi_step_transform_joins_batches():
    env = VectorEnv(Together, 2, events={2: {"a_0": "terminate"}, 4: {"a_1": "terminate"}}, pay=lambda agent, t: t)
    transform = MultiStepTransform(2, 0.5, reward_keys=[("a", "reward")], done_keys=[])
    data = torch.cat([transform.inv(batch) for batch in Collector(env, frames_per_batch=6, total_frames=12)], 1)[1]
    assert flat(data, "next", "a", "reward") == [[2, 2], [2, 3.5], [0, 5], [0, 4]]
    assert flat(data, "next", "terminated") == [False, False, True, True]


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_slice_stays_within_one_episode(ndim):
    env, sampler = VectorEnv(Together, 2, length=7), SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(40, ndim=ndim), sampler=sampler, batch_size=150)
    for number, batch in enumerate(Collector(env, frames_per_batch=8, total_frames=64)):
        buffer.extend(batch if ndim == 2 else batch.reshape(-1))
        slices = buffer.sample().reshape(-1, 3)
        assert (slices["a", "observation"].diff(dim=1) == 1).all()
        assert not slices["env_id"].diff().any()
        if number == 2:
            env.reset()


@pytest.mark.parametrize("place", [lambda policy: {"agents": policy}, League], ids=["group", "league"])
def test_epsilon_greedy_draws_every_legal_action_of_a_padded_group_and_no_other(place):
    torch.manual_seed(0)
    env = VectorEnv("simple_speaker_listener_v4", 2, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP)
    still = TensorDictModule(lambda mask: mask.long() * 0, ["mask"], ["action"])
    policy = TensorDictSequential(still, EGreedyModule(Categorical(5), action_mask_key="action_mask"))
    speaker, listener = next(iter(Collector(env, place(policy), frames_per_batch=40)))["agents", "action"].unbind(-1)
    assert (speaker.unique().tolist(), listener.unique().tolist()) == ([0, 1, 2], [0, 1, 2, 3, 4])


@pytest.mark.parametrize("place", [lambda policy: {"a": policy}, League], ids=["group", "league"])
@pytest.mark.parametrize("noise", [AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule])
def test_noise_is_each_agents_own_within_bounds_and_can_be_switched_off(noise, place):
    torch.manual_seed(0)
    env, still = (
        VectorEnv(Together, 4, action_space=PAIR),
        TensorDictModule(torch.zeros_like, ["observation"], ["action"]),
    )
    policy = place(TensorDictSequential(still, noise(Bounded(0.0, 1.0, (2,)))))
    noisy, plain = (
        next(iter(Collector(env, policy, frames_per_batch=32, exploration_type=kind)))["a", "action"]
        for kind in ("random", "deterministic")
    )
    inside = noisy[(noisy > 0) & (noisy < 1)]
    assert len(inside.unique()) == len(inside) > 20
    assert noisy.min() == 0
    assert noisy.max() <= 1
    assert not plain.any()


class Lingering(BaseParallelWrapper):
    """Everyone stays, unflagged, until the episode ends."""

    def reset(self, seed=None, options=None):
        self.agents, self.dead = self.possible_agents[:], set()
        return self.env.reset(seed, options)

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self.dead |= set(filter(terminated.get, terminated))
        if self.env.agents:
            return {agent: observations[agent] for agent in self.env.agents}, rewards, {}, {}, infos
        self.agents = []
        return observations, rewards, dict.fromkeys(self.dead, True), truncated, infos


def play_still(game):
    return PettingZooEnv(game).rollout(20, {"agent": lambda agents: agents.set("action", agents["mask"].long() * 0)})


def test_an_agent_that_is_kept_in_the_game_gets_its_late_rewards():
    data = play_still(Lingering(Squad(**STORIES["all die"])))
    assert returns(data, "agent") == [5, 5, 5]
    assert data["agent", "mask"].sum(0).tolist() == [3, 1, 5]


def test_black_death_adds_a_step_and_terminates_at_a_time_limit():
    data = play_still(supersuit.black_death_v3(Squad(events={2: {"agent_0": "terminate"}})))
    assert returns(data, "agent") == [7, 7, 7]
    assert flat(data, "next", "terminated") == [False] * 6 + [True]


@pytest.mark.parametrize(
    ("tool", "on_failure"),
    [
        (AgentTransitions("a"), "raise"),
        (EpisodeStats(keep=[("a", "info")]), "raise"),
        (EpisodeStats(), "restart"),
        (WholeEpisodes(), "restart"),
    ],
)
def test_a_compact_batch_is_refused_where_it_lacks_a_key(tool, on_failure):
    env = to_torchrl(VectorEnv(Together, 2, on_failure=on_failure, tell=lambda agent, t: {"x": t}))
    batch = next(iter(torchrl.collectors.Collector(env, None, frames_per_batch=8, compact_obs=True)))
    with refused(ValueError, "compact_obs"):
        tool(batch)
