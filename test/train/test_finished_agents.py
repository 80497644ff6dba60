"""What the tools make of an agent that finishes early: its later rewards, its last info, and a team's estimate."""

import pytest
import torch
from envs import InTurn, Move, Together, knockout
from gymnasium.spaces import Text
from helpers import F, T, assert_same, flat, refused, through_a_file
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

from marlenv import AgentTransitions, EpisodeStats, PettingZooEnv, VectorEnv, evaluate, gae

DIES, IS_CUT = {2: {"a_0": "terminate"}}, {2: {"a_0": "truncate"}}
RETURNS = DIES | {4: {"a_0": "join"}}


class Team(Together):
    """Step t pays t to both agents, in the game or not. The sixth is the last."""

    def __init__(self, events):
        super().__init__(events=events, length=6)

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, dict.fromkeys(self.possible_agents, float(self.t)), *rest


def played(events, value=0.0):
    data = PettingZooEnv(Team(events)).rollout(9)
    for side in data["a"], data["next", "a"]:
        side["state_value"] = torch.full((6, 2, 1), value)
    return data


def test_a_return_counts_what_the_dead_are_paid():
    assert evaluate(PettingZooEnv(Team(DIES)), episodes=1)["a", "return"].tolist() == [[21, 21]]


@pytest.mark.parametrize("events", [DIES, IS_CUT, RETURNS])
def test_a_reward_for_a_finished_agent_is_refused_by_default(events):
    data, transitions = played(events), AgentTransitions("a")
    transitions(data[:2])
    for tool in (transitions, lambda batch: gae(batch, "a", gamma=1, lmbda=1)):
        with refused(ValueError, "Agent 0", "after_death='credit'", "after_death='ignore'"):
            tool(data[2:])
    with refused(ValueError, "step 2"):
        AgentTransitions("a")(data.exclude(("a", "done")))
    with refused(ValueError, "after_death", "'keep'"):
        AgentTransitions("a", after_death="keep")


@pytest.mark.parametrize("size", [1, 2, 4, 6])
@pytest.mark.parametrize(
    ("events", "choice", "earned", "terminated"),
    [
        (DIES, "ignore", [1, 2], [F, T]),
        (DIES, "credit", [1, 20], [F, T]),
        (IS_CUT, "credit", [1, 2], [F, F]),
        (RETURNS, "ignore", [1, 2, 5, 6], [F, T, F, F]),
        (RETURNS, "credit", [1, 9, 5, 6], [F, T, F, F]),
    ],
)
def test_what_the_last_turn_earns(events, choice, earned, terminated, size):
    data, settings, found = played(events, 100.0), {"gamma": 1, "lmbda": 0, "after_death": choice}, []
    state = AgentTransitions("a", **settings).state_dict()
    for piece in data.split(size):
        (transitions := AgentTransitions("a", **settings)).load_state_dict(state)
        found.append(transitions(piece))
        state = through_a_file(transitions.state_dict())
    turns = torch.cat(found)
    own, other = turns[turns["agent"] == 0], turns[turns["agent"] == 1]
    assert (flat(own, "next", "reward"), flat(own, "next", "terminated")) == (earned, terminated)
    assert flat(other, "next", "reward") == [1, 2, 3, 4, 5, 6]
    targets = [reward + 100 * (not over) for reward, over in zip(earned, terminated, strict=True)]
    steps = gae(data, "a", **settings)["a"][:, 0]
    assert flat(own, "value_target") == steps["value_target"][steps["valid"]].tolist() == targets


def test_a_dead_agents_turn_is_open_only_under_credit():
    data, transitions = played(DIES)[:4], AgentTransitions("a", after_death="credit")
    with refused(ValueError, "open"):
        gae(data, "a", gamma=1, lmbda=1, after_death="credit")
    assert transitions(data)["agent"].tolist() == [0, 1, 1, 1, 1]
    with refused(ValueError, "after_death='credit'"):
        AgentTransitions("a").load_state_dict(transitions.state_dict())


def test_a_dead_opponents_reward_and_one_before_the_first_turn_need_no_choice():
    data = played(DIES)
    data["a", "league", "learner"] = torch.tensor([F, T]).repeat(6, 1)
    assert flat(AgentTransitions("a")(data), "next", "reward") == [1, 2, 3, 4, 5, 6]
    early = PettingZooEnv(InTurn([Move({"a_1": 7}), Move({"a_1": 1})])).rollout(2)
    assert flat(AgentTransitions("a")(early), "next", "reward") == [0, 1]
    assert EpisodeStats()(early)["a", "return"].tolist() == [[0, 8]]


@pytest.mark.parametrize("place", [(), ("p",)], ids=["root", "group"])
@pytest.mark.parametrize("limit", [None, 4])
def test_a_teams_estimate_is_torchrls_by_the_roots_flags(place, limit):
    data = VectorEnv(knockout, 2, max_episode_steps=limit).rollout(13, break_when_any_done=False)
    torch.manual_seed(0)
    reward = data["next", "p", "reward"].normal_()
    values = torch.randn(2, 2, 13, 3 if place else 1, 1)
    for side, value in zip((data, data["next"]), values, strict=True):
        side[(*place, "state_value")] = value if place else value[:, :, 0]
    flags = [data["next", name][:, :, None].expand_as(reward) for name in ("done", "terminated")]
    expected = generalized_advantage_estimate(0.9, 0.8, *values.expand(2, *reward.shape), reward, *flags, time_dim=1)
    agents = gae(data, "p", gamma=0.9, lmbda=0.8, team=True)["p"]
    torch.testing.assert_close((agents["advantage"], agents["value_target"]), expected)
    assert torch.equal(agents["valid"][..., 0], agents["mask"])


@pytest.mark.parametrize(("choice", "target"), [(None, 21), ("credit", 21), ("ignore", 3)])
def test_a_team_counts_the_deads_rewards_unless_they_are_ignored(choice, target):
    agents = gae(played(DIES), "a", gamma=1, lmbda=1, team=True, after_death=choice)["a"]
    assert flat(agents, "value_target")[0] == [target, 21]


@pytest.mark.filterwarnings("ignore:You requested advantage normalization")
@pytest.mark.parametrize("group", [(), ("p",)], ids=["on the group", "on the batch"])
def test_torchrls_loss_skips_the_steps_on_which_an_agent_did_not_act(group):
    def make_loss(*group, normalize):
        def linear(size, name):
            torch.manual_seed(size)
            return TensorDictModule(torch.nn.Linear(2, size), [(*group, "observation")], [(*group, name)])

        actor = ProbabilisticActor(
            linear(3, "logits"),
            in_keys={"logits": (*group, "logits")},
            out_keys=[(*group, "action")],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        loss = ClipPPOLoss(actor, linear(1, "state_value"), normalize_advantage=normalize)
        names = {name: name for name in ("advantage", "value_target", "action")}
        names |= {"value": "state_value", "sample_log_prob": "action_log_prob"}
        loss.set_keys(**{role: (*group, name) for role, name in names.items()})
        return loss

    data = VectorEnv(knockout, 2, seed=0).rollout(5)
    data["p", "action_log_prob"] = torch.full((2, 5, 3), -1.0)
    data["p", "state_value"] = data["next", "p", "state_value"] = torch.ones(2, 5, 3, 1)
    agents = gae(data, "p", gamma=0.9, lmbda=0.8)["p"]
    real = agents[agents["mask"]].exclude("shifted_valid")
    real["advantage"] = (real["advantage"] - real["advantage"].mean()) / real["advantage"].std(correction=0)
    expected, found = make_loss(normalize=False)(real), make_loss(*group, normalize=True)(data if group else agents)
    for name in ("loss_objective", "loss_critic", "loss_entropy"):
        torch.testing.assert_close(found[name], expected[name])


@pytest.mark.parametrize("size", [1, 2, 5, 12])
def test_keep_gives_what_each_agent_last_had(size):
    def tell(agent, t):
        if agent == "a_2":
            return {"score": 7} if t == 0 else {}
        return {"score": t, "why": "x" * t} if t in (1, 2, 3) else {}

    options = {"agents": ("a_0", "a_1", "a_2"), "events": DIES, "tell": tell}
    options |= {"announce": lambda t: {"clock": t} if t < 3 else {}, "info_spaces": {"score": int, "why": Text(4)}}
    data = VectorEnv(Together, 2, seed=0, **options).rollout(12, break_when_any_done=False)
    data["a", "action"] = torch.arange(12).view(1, 12, 1) % 4 + torch.ones(2, 12, 3, dtype=torch.long)
    for name in ("info", "info_mask"):  # The last episode of env 1 gives no score, and must not inherit one.
        data["next", "a", name, "score"][1, 8:] = data["a", name, "score"][1, 8:] = 0
    keep = [("a", name) for name in ("info", "info_mask", "observation", "action")] + [("info", "clock")]
    state, found = EpisodeStats(keep=keep).state_dict(), []
    for piece in data.split(size, 1):
        (stats := EpisodeStats(keep=keep)).load_state_dict(state)
        found.append(stats(piece))
        state = through_a_file(stats.state_dict())
    episodes = torch.cat(found)
    assert flat(episodes, "a", "info", "score") == [[2, 3, 7]] * 5 + [[0, 0, 0]]
    assert flat(episodes, "a", "info_mask", "score") == [[T, T, T]] * 5 + [[F, F, F]]
    assert flat(episodes, "a", "info", "why", "length") == [[2, 3, 0]] * 6
    assert episodes["a", "observation"][..., 0].tolist() == [[2, 4, 4]] * 6
    assert (flat(episodes, "a", "action"), episodes["info", "clock"].tolist()) == ([[2, 4, 4]] * 6, [2] * 6)
    assert_same(EpisodeStats(keep=[("next", "a", "info")])(data)["next", "a", "info"], episodes["a", "info"])


def test_a_state_that_has_not_kept_a_key_is_refused():
    saved = EpisodeStats(keep=[("a", "info")]).state_dict()
    EpisodeStats(keep=[("a", "info", "won")]).load_state_dict(saved)
    with refused(ValueError, "keep=[('a', 'info')]"):
        EpisodeStats(keep=[("a", "observation")]).load_state_dict(saved)
