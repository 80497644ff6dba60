"""TorchRL's modules that keep state, in every place that a policy can play."""

import numpy as np
import pytest
import torch
import torchrl.collectors
from envs import InTurn, Move, Together
from gymnasium.spaces import Box
from helpers import assert_same, refused, through_a_file
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import modules
from torchrl.data import Unbounded
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules.models.exploration import gSDEModule

from marlenv import Collector, League, VectorEnv, step_mdp
from marlenv.interop.gymnasium import AgentEnv
from marlenv.interop.torchrl import to_torchrl

STAGE = {"action_space": Box(-np.inf, np.inf, (2,)), "see": lambda agent, t: np.ones(2, np.float32)}


def together():
    return Together(**STAGE)


def in_turn():
    return InTurn([Move()] * 8, agents=["a_0", "a_1"], **STAGE)


def in_league(policy):
    return League(policy, seed=0)


everywhere = pytest.mark.parametrize(
    ("place", "options"),
    [(lambda policy: {"a": policy}, {}), (lambda policy: {"a": policy}, {"asynchronous": True}), (in_league, {})],
    ids=["group", "asynchronous", "league"],
)
both_games = pytest.mark.parametrize("game", [together, in_turn])


def own_actions(game, policy, options, envs=50):
    """`[envs, agents, episodes, turns, 2]`, collected in batches that end in mid-episode."""
    torch.manual_seed(0)
    steps = 8 if game is together else 16
    env = VectorEnv(game, envs, num_workers=0)
    data = torch.cat(list(Collector(env, policy, frames_per_batch=envs, total_frames=envs * steps, **options)), 1)["a"]
    return data["action"].transpose(1, 2)[data["mask"].transpose(1, 2)].reshape(envs, 2, 2, 4, 2)


def noisy(*group):
    return TensorDictSequential(
        TensorDictModule(torch.zeros_like, [(*group, "observation")], [(*group, "action")]),
        modules.OrnsteinUhlenbeckProcessModule(Unbounded((2,)), safe=False, action_key=(*group, "action")),
    )


def test_correlated_noise_is_that_of_torchrls_own_collector():
    env = TransformedEnv(to_torchrl(VectorEnv(together, 3)), InitTracker())
    theirs = torchrl.collectors.Collector(env, noisy("a"), frames_per_batch=30, total_frames=30)
    torch.manual_seed(0)
    expected = next(iter(theirs))["a", "action"]
    for policy in (noisy("a"), {"a": noisy()}, {"a": lambda agents, inner=noisy(): inner(agents)}):  # noqa: B008
        torch.manual_seed(0)
        torch.testing.assert_close(
            next(iter(Collector(VectorEnv(together, 3), policy, frames_per_batch=30)))["a", "action"], expected
        )
    assert expected.abs().min() > 0


@everywhere
@both_games
def test_correlated_noise_moves_once_a_turn_and_starts_again_with_each_episode(game, place, options):
    noise = own_actions(game, place(noisy()), options, envs=500)
    variances = noise.transpose(0, 3).flatten(1).var(1) / (0.2**2 * 0.01)
    torch.testing.assert_close(variances, torch.tensor([1.0, 2, 3, 4]), rtol=0.1, atol=0)


def dropout():
    return TensorDictSequential(modules.ConsistentDropoutModule(0.5, in_keys="observation", out_keys="action"))


def gsde():
    return TensorDictSequential(
        TensorDictModule(torch.zeros_like, ["observation"], ["mean"]),
        TensorDictModule(gSDEModule(2, 2), ["mean", "observation", "noise"], ["loc", "scale", "action", "noise"]),
    )


@everywhere
@both_games
@pytest.mark.parametrize("make", [dropout, gsde])
def test_noise_that_lasts_an_episode_is_drawn_anew_for_the_next(make, game, place, options):
    actions = own_actions(game, place(make()), options)
    assert (actions == actions[:, :, :, :1]).all()
    assert (actions[:, :, 0] != actions[:, :, 1]).float().mean() > 0.3
    assert (actions[:, :, 1] != 0).float().mean((0, 2, 3)).min() > 0.3


def test_a_loss_finds_the_noise_that_each_step_used():
    policy = gsde()
    agents = next(iter(Collector(VectorEnv(together, 3), {"a": policy}, frames_per_batch=30)))["a"]
    torch.testing.assert_close((policy[1].module.sigma * agents["noise"]).sum(-1), agents["action"])


@everywhere
@both_games
def test_a_plan_of_several_actions_is_played_in_order(game, place, options):
    planner = TensorDictModule(
        lambda seen: seen[..., None, :] * torch.arange(1.0, 4)[:, None], ["observation"], ["action"]
    )
    actions = own_actions(game, place(modules.MultiStepActorWrapper(planner, 3)), options, envs=2)
    assert (actions[..., 0] == torch.tensor([1, 2, 3, 1])).all()


@everywhere
def test_kept_state_resumes_and_an_ordinary_key_does_not_come_back(place, options):
    def forgetful(agents):
        assert "logits" not in agents.keys()
        return policy(agents).set("logits", agents["observation"])

    policy = noisy()
    first, second = (Collector(VectorEnv(together, 2), place(forgetful), frames_per_batch=4, **options) for _ in "12")
    assert "logits" not in next(iter(first))["next", "a"].keys()
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(*(torch.manual_seed(0) and next(iter(one)) for one in (first, second)))


def test_a_gru_plays_in_an_agent_env_as_in_a_rollout():
    seen = []
    policy = TensorDictSequential(
        modules.GRUModule(input_size=2, hidden_size=2, in_key="observation", out_key="action"),
        TensorDictModule(
            lambda action: seen.append(action.reshape(-1, 2)[-1].tolist()) or action, ["action"], ["action"]
        ),
    )
    VectorEnv(together, 1).rollout(4, {"a": policy})
    expected, seen[:] = torch.tensor(seen * 2), []
    env = AgentEnv(together, "a_0", opponents=policy)
    for _ in range(2):
        env.reset()
        [env.step(np.zeros(2, np.float32)) for _ in range(4)]
    torch.testing.assert_close(torch.tensor(seen), expected)
    assert len(expected.unique(dim=0)) == 4


def transformer():
    return modules.TransformerModule(
        input_size=2, hidden_size=2, num_layers=1, num_heads=1, max_seq_len=8, in_key="observation", out_key="action"
    )


def test_a_transformer_that_has_lost_its_episodes_is_refused_until_new_ones_start():
    policy, env, other = {"a": transformer()}, VectorEnv(together, 2), VectorEnv(together, 2)
    batches = iter(collector := Collector(env, policy, frames_per_batch=4))
    first, state, _ = next(batches), collector.state_dict(), next(batches)
    other.rollout(2, policy)  # Between episodes, there is nothing to lose.
    torch.testing.assert_close(next(batches)["a", "action"], first["a", "action"])
    other.rollout(2, policy)
    with refused(RuntimeError, "played elsewhere", "loop over the collector again"):
        next(batches)
    assert next(iter(collector))["is_init"][:, 0].all()
    collector.load_state_dict(state)
    with refused(RuntimeError, "games=False"):
        next(iter(collector))
    collector.load_state_dict(state, games=False)
    torch.testing.assert_close(next(iter(collector))["a", "action"], first["a", "action"])


def test_a_transformer_goes_on_in_a_rollout_only_with_the_episodes_that_it_holds():
    policy, env, other = {"a": transformer()}, VectorEnv(together, 2), VectorEnv(together, 2)
    whole, point = other.rollout(3, policy), step_mdp(env.rollout(1, policy)[:, -1])
    second = env.rollout(1, policy, tensordict=point)
    torch.testing.assert_close(second["a", "action"], whole["a", "action"][:, 1:2])
    other.rollout(2, policy)
    with refused(RuntimeError, "played elsewhere"):
        env.rollout(1, policy, tensordict=step_mdp(second[:, -1]))


def test_state_inside_a_module_is_refused_where_rows_move():
    policy = transformer()
    actions = own_actions(together, {"a": policy}, {}, envs=2)
    torch.testing.assert_close(actions[:, :, 0], actions[:, :, 1])
    for use in (
        lambda: own_actions(together, in_league(policy), {}),
        lambda: own_actions(together, {"a": policy}, {"asynchronous": True}),
        lambda: AgentEnv(in_turn, "a_1", opponents=policy).reset(),
        lambda: VectorEnv(together, 1, group_map={"x": ["a_0"], "y": ["a_1"]}).rollout(1, {"x": policy, "y": policy}),
    ):
        with refused(ValueError, "TransformerModule", "by the row"):
            use()
    owner = noisy()
    owner.critic = policy
    assert own_actions(together, in_league(owner), {}).any()


def test_a_module_that_needs_a_primer_is_refused():
    with refused(ValueError, "TensorDictPrimer", "to_torchrl"):
        VectorEnv(together, 1).rollout(1, modules.RSSMStateEstimatorV3(torch.nn.Identity(), torch.nn.Identity()))


@pytest.mark.parametrize("explorer", ["EGreedyModule", "AdditiveGaussianModule", "OrnsteinUhlenbeckProcessModule"])
@pytest.mark.parametrize("key", ["a", ("a", "action")])
def test_a_torchrl_module_given_our_spec_says_where_to_get_its_own(explorer, key):
    env, still = VectorEnv(together, 2), TensorDictModule(torch.zeros_like, ["observation"], ["action"])

    def play(spec):
        policy = TensorDictSequential(still, getattr(modules, explorer)(spec))
        return next(iter(Collector(env, {"a": policy}, frames_per_batch=4)))

    with pytest.raises(Exception, match="to_torchrl"):
        play(env.action_spec[key])
    assert play(to_torchrl(env).full_action_spec_unbatched["a", "action"])["a", "action"].any()
