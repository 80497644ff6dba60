"""A policy that writes logits and no action leaves the choice to marlenv."""

import functools
import math

import numpy as np
import pytest
import torch
from batched_envs import PlainRace, Race
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict.nn import InteractionType, set_interaction_type

from marlenv import Collector, League, PettingZooEnv, VectorEnv, evaluate, tournament
from marlenv._errors import ActionError
from marlenv.data.chance import softmax
from marlenv.interop.gymnasium import AgentEnv

NAN, INF = math.nan, math.inf
FOUR = spaces.Discrete(4)


class Table(ParallelEnv):
    """Each agent has an action space and one fixed mask. It is paid its action, if that is a number."""

    def __init__(self, **agents):
        self.metadata, self.possible_agents, self.seats = {"name": "table"}, list(agents), agents

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return self.seats[agent][0]

    def reset(self, seed=None, options=None):
        self.agents, self.steps = self.possible_agents[:], 0
        return self.shown()

    def step(self, actions):
        self.steps += 1
        seen, infos = self.shown()
        over, paid = self.steps == 50, {agent: one if np.isscalar(one) else 0 for agent, one in actions.items()}
        self.agents = [] if over else self.agents
        return seen, paid, dict.fromkeys(seen, over), dict.fromkeys(seen, False), infos

    def shown(self):
        infos = {agent: {} if mask is None else {"action_mask": mask} for agent, (_, mask) in self.seats.items()}
        return {agent: np.zeros(1, np.float32) for agent in self.seats}, infos


def table(options=None, **agents):
    return PettingZooEnv(lambda: Table(**agents), seed=0, **options or {})


def fixed(logits, dtype=torch.float32):
    logits = torch.as_tensor(logits, dtype=dtype)
    return lambda agents: agents.set("logits", logits.expand(*agents.shape, *logits.shape))


class Rater(torch.nn.Module):
    """Its logits come from exact sums, so they do not depend on how many rows it is given."""

    def __init__(self, key=("observation", "square"), values=3):
        super().__init__()
        self.key, self.weight = key, torch.nn.Parameter(torch.arange(values) / 4)

    def forward(self, agents):
        return agents.set("logits", (agents[self.key].flatten(agents.ndim).sum(-1, True) - 1) * self.weight)


def exact(logits, legal):
    return logits.double().masked_fill(~legal, -INF).log_softmax(-1)


def assert_follows(actions, probabilities):
    counts, expected = np.bincount(actions.flatten(), minlength=len(probabilities)), actions.numel() * probabilities
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected * (1 - probabilities))).all(), (counts, expected)


def choosers():
    yield softmax.choose
    pytest.importorskip("numba")
    from marlenv.envs.batched.compiled.sampling import _choose

    yield _choose


def test_numpy_and_numba_choose_alike_and_legally_whatever_the_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 7)) * rng.choice([0, 1, 30, 1e300], (20_000, 1))
    logits = np.where(rng.random(logits.shape) < 0.1, rng.choice([NAN, INF, -INF, -INF], logits.shape), logits)
    legal = rng.random(logits.shape) < 0.4
    legal[np.arange(len(legal)), rng.integers(7, size=len(legal))] = True
    wanted = exact(torch.from_numpy(logits), torch.from_numpy(legal)).numpy()
    for noise in (rng.random(len(legal)), np.zeros(len(legal)), np.full(len(legal), 1 - 2.0**-53), np.empty(0)):
        results = [choose(logits, legal, noise) for choose in choosers()]
        for chosen, log_probs in results:
            assert np.take_along_axis(legal, chosen[:, None], 1).all()
            assert not np.isinf(log_probs).any()
            np.testing.assert_allclose(log_probs, np.take_along_axis(wanted, chosen[:, None], 1)[:, 0], 1e-9, 1e-12)
        if not len(noise) or noise.min() < 0.5:  # At the very top, the last bit of an exponential decides.
            np.testing.assert_array_equal(results[0][0], results[1][0])


@pytest.mark.parametrize("form", [dict, League])
def test_frequencies_are_the_softmax_and_a_random_group_is_independent(form):
    env = table(a_0=(FOUR, [1, 0, 1, 1]), a_1=(FOUR, [1, 0, 1, 1]), b_0=(FOUR, None))
    policy = {"a": fixed([0.0, NAN, 1.0, -1.0]), "b": None}
    data = env.rollout(1500, form(policy), break_when_any_done=False)
    chances = np.exp([0, -INF, 1, -1]) / np.exp([0, 1, -1]).sum()
    ours, theirs = data["a", "action"], data["b", "action"][:, 0]
    assert_follows(ours, chances)
    assert_follows(ours[:, 0] * 4 + ours[:, 1], np.outer(chances, chances).ravel())
    assert_follows(ours[:, 0] * 4 + theirs, np.outer(chances, np.full(4, 0.25)).ravel())
    torch.testing.assert_close(data["a", "action_log_prob"], torch.tensor(chances).log().float()[ours])


@pytest.mark.parametrize("options", [{}, {"use_action_mask": False, "use_mask": False}, {"categorical_actions": False}])
def test_a_padded_group_keeps_to_its_masks(options):
    env = table(options | {"group_map": {"a": ["x", "y"]}}, x=(spaces.Discrete(2), None), y=(FOUR, [0, 1, 0, 1]))
    data = env.rollout(50, {"a": fixed([0.0] * 4)})["a"]
    actions = data["action"] if options.get("categorical_actions", True) else data["action"].argmax(-1)
    assert [set(own) for own in actions.T.tolist()] == [{0, 1}, {1, 3}]
    torch.testing.assert_close(data["action_log_prob"], torch.full((50, 2), math.log(0.5)))


@pytest.mark.parametrize("form", [dict, League])
@pytest.mark.parametrize("with_graph", [False, True])
def test_the_parts_of_an_action_are_drawn_apart_and_their_log_probabilities_add_up(form, with_graph):
    space = spaces.Dict(aim=spaces.MultiDiscrete([2, 3]), move=FOUR)
    env = table(a_0=(space, {"aim": ([1, 1], [1, 0, 1]), "move": [0, 1, 1, 0]}), a_1=(space, None))
    bias = torch.zeros((), requires_grad=with_graph)

    def policy(agents):
        return agents.set("logits", agents["action_mask"].apply(lambda mask: torch.randn(mask.shape) + bias))

    data = env.rollout(50, form({"a": policy}))["a"]
    aim, move = (
        exact(data["logits", part], data["action_mask", part]).gather(-1, data["action", part][..., None])[..., 0]
        for part in ("aim", "move")
    )
    torch.testing.assert_close(data["action_log_prob"], (aim.sum(-1) + move).float())
    assert data["action_log_prob"].requires_grad == data["logits", "aim"].requires_grad
    assert (
        len({(*aim, move) for aim, move in zip(*(one[:, 0].tolist() for one in data["action"].values()), strict=True)})
        == 8
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_gradient_is_torchs_and_any_precision_will_do(dtype):
    weights = torch.tensor([0.5, NAN, 1.0, -INF], dtype=dtype, requires_grad=True)
    legal = torch.tensor([True, False, True, True])
    data = table(a_0=(FOUR, legal.numpy())).rollout(20, {"a": fixed(weights, dtype)})["a"]
    with torch.no_grad():
        plain = table(a_0=(FOUR, legal.numpy())).rollout(20, {"a": fixed(weights.detach(), dtype)})["a"]
    torch.testing.assert_close(plain["action_log_prob"], data["action_log_prob"])
    (ours,), (theirs,) = (
        torch.autograd.grad(one.sum(), weights)
        for one in (data["action_log_prob"], exact(weights, legal)[data["action"]])
    )
    torch.testing.assert_close(ours, theirs, atol=0.1 if dtype.itemsize == 2 else 1e-5, rtol=0)


def race(task=PlainRace, policy=None, options=None, **collecting):
    with VectorEnv(task, 4, seed=3, **options or {}) as env:
        policy = {"runner": Rater()} if policy is None else policy
        batches = torch.cat(list(Collector(env, policy, frames_per_batch=48, total_frames=96, **collecting)), 1)
    agents = batches["runner"]
    return agents["action"][agents["mask"]].tolist(), agents["action_log_prob"][agents["mask"]].tolist()


def whole_env(data):
    return data.set("runner", Rater()(data["runner"]))


def test_draws_depend_on_the_seed_alone():
    wanted = race()
    assert set(wanted[0]) == {0, 1, 2}
    torch.manual_seed(1)
    before = torch.get_rng_state()
    assert race(Race) == race(policy=whole_env) == race(policy=League(Rater())) == wanted
    assert torch.equal(torch.get_rng_state(), before)


def test_draws_do_not_depend_on_numba():
    pytest.importorskip("numba")
    compiled = functools.partial(Race, compiled=True)
    assert race(compiled) == race(compiled, League(Rater())) == race(Race)


@pytest.mark.slow
@pytest.mark.parametrize("collecting", [{"asynchronous": True}, {"policy_in_workers": True}])
def test_draws_do_not_depend_on_workers(collecting):
    def league():
        made = League(Rater(), seed=0)
        made.add("random", None)
        made.freeze("old")
        return made

    workers = {"num_workers": 2}
    assert race(options=workers, **collecting) == race()
    assert race(policy=league(), options=workers, **collecting) == race(policy=league())


def test_one_env_draws_as_it_does_among_others():
    alone = PettingZooEnv(PlainRace, seed=3).rollout(30, {"runner": Rater()}, break_when_any_done=False)
    among = VectorEnv(PlainRace, 3, seed=3).rollout(30, {"runner": Rater()}, break_when_any_done=False)
    assert torch.equal(alone["runner", "action"], among["runner", "action"][0])


def test_a_collectors_state_holds_the_stream():
    first, second = (
        Collector(VectorEnv(Race, 4, seed=seed), {"runner": Rater()}, frames_per_batch=40) for seed in (0, 1)
    )
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert torch.equal(next(batches)["runner", "action"], next(iter(second))["runner", "action"])


def test_a_deterministic_type_takes_the_best_legal_action_wherever_a_policy_plays():
    task = functools.partial(Table, a_0=(FOUR, [1, 1, 1, 0]), a_1=(FOUR, [1, 1, 1, 0]))
    env, policy, other = PettingZooEnv(task), fixed([0.0, 0.0, 0.1, 9.0]), fixed([0.0, 0.1, 0.0, 9.0])
    with set_interaction_type(InteractionType.MODE):
        data = env.rollout(10, {"a": policy})["a"]
    assert (data["action"] == 2).all()
    torch.testing.assert_close(data["action_log_prob"], torch.full((10, 2), 0.1 - math.log(2 + math.exp(0.1))))
    assert (evaluate(env, {"a": policy}, episodes=1, exploration_type="deterministic")["a", "return"] == 100).all()
    result = tournament(env, {"two": policy, "one": other}, episodes=2, exploration_type="deterministic")
    assert result.score[0, 1] == 1


def test_an_agent_envs_opponents_draw_by_its_seed():
    def game(seed):
        env = AgentEnv("tictactoe_v3", "player_2", fixed([0.0, 0.0, 0.0] + [-INF] * 6))
        return int(env.reset(seed=seed)[0]["observation"].sum(-1).argmax())

    openings = [game(seed) for seed in range(12)]
    assert set(openings) == {0, 1, 2}
    assert [game(seed) for seed in range(4)] == openings[:4]


@pytest.mark.parametrize("with_graph", [False, True])
def test_the_logits_of_an_agent_that_waits_may_hold_anything(with_graph):
    weights = torch.zeros(9, requires_grad=with_graph)

    def policy(players):
        return players.set("logits", weights + torch.where(players["mask"], 0, NAN)[..., None])

    players = PettingZooEnv("tictactoe_v3", seed=0).rollout(5, {"player": policy})["player"]
    wanted = -players["action_mask"].sum(-1).log() * players["mask"]
    torch.testing.assert_close(players["action_log_prob"], wanted)
    if with_graph:
        assert torch.autograd.grad(players["action_log_prob"].sum(), weights)[0].isfinite().all()


def test_a_policy_that_writes_its_action_is_left_alone():
    def policy(agents):
        return fixed([NAN])(agents).set("action", torch.full(agents.shape, 3))

    data = table(a_0=(FOUR, None)).rollout(5, {"a": policy})["a"]
    assert (data["action"] == 3).all()
    assert "action_log_prob" not in data


@pytest.mark.parametrize("form", [dict, League])
@pytest.mark.parametrize(
    ("seat", "logits", "message"),
    [
        ((FOUR, None), [0, NAN, 0, 0], "NaN for a legal action of agent 'a_0'"),
        ((FOUR, None), [0, INF, 0, 0], "infinity for a legal action"),
        ((FOUR, [1, 1, 0, 0]), [-INF, -INF, 0, 0], "-inf for every legal action"),
        ((FOUR, None), [0, 0, 0], r"must be floats of shape \(1, 4\)"),
        ((spaces.Dict(move=FOUR), None), [0] * 4, r"\('logits', 'move'\).*no such key"),
        ((spaces.Box(0, 1, (2,)), None), [0, 0], "is a Box.*write 'action'"),
        ((spaces.MultiDiscrete([3, 4]), np.ones((3, 4), np.int8)), [[0] * 4] * 2, "joint mask.*write 'action'"),
    ],
)
def test_logits_that_give_no_action_are_refused(form, seat, logits, message):
    with pytest.raises(ActionError, match=message):
        table(a_0=seat).rollout(1, form({"a": fixed(logits)}))


def test_logits_at_the_root_are_refused():
    with pytest.raises(ActionError, match=r"as \('a', 'logits'\)"):
        table(a_0=(FOUR, None)).rollout(1, fixed([0.0] * 4))
