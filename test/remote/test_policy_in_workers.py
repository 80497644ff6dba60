"""`Collector(policy_in_workers=True)` while nothing goes wrong."""

import itertools
import os
import random
import threading

import importable_policies
import numpy as np
import pytest
import torch
from batched_envs import Clock
from helpers import assert_same, refused, through_a_file
from in_workers import Marker, assert_as_without_workers, league
from processes import linux_only
from torchrl.modules import MultiAgentMLP

from marlenv import Collector, League, PettingZooEnv, VectorEnv


@pytest.fixture(scope="module")
def _shared():
    with VectorEnv(Clock, 3, num_workers=2) as env:
        yield env


@pytest.fixture
def env(_shared):
    """Workers take seconds to import torch, so the tests share them."""
    _shared.set_attr("bonus", 0.0), _shared.set_attr("level", 0.0), _shared.set_seed(0)
    return _shared


def collect(env, policy=None, steps=3, batches=None, **options):
    frames = steps * env.num_envs
    return Collector(
        env,
        policy,
        frames_per_batch=frames,
        total_frames=batches and batches * frames,
        **{"policy_in_workers": True} | options,
    )


def mark_of(batch):
    return int(batch["a", "mark"].unique())


def sampling(agents):
    return agents.set("action", torch.randint(3, agents.shape))


@pytest.mark.parametrize(
    ("task", "group", "num_envs", "workers", "options"),
    [
        ("tictactoe_v3", "player", 5, 2, {}),
        ("fast/simple_tag_v4", "adversary", 301, 2, {"max_cycles": 9, "return_state": True}),
    ],
)
def test_every_key_is_that_of_a_collector_without_it(task, group, num_envs, workers, options):
    with VectorEnv(task, num_envs, num_workers=workers, seed=0, **options) as env:
        assert_as_without_workers(env, group, VectorEnv(task, num_envs, seed=0, **options))


@pytest.mark.parametrize(("lag", "marks"), [(0, [0, 1, 2, 3]), (1, [0, 0, 1, 2])])
def test_each_batch_is_played_by_the_policy_as_it_was_when_it_started(env, lag, marks):
    policy, played = Marker(), []
    for batch in collect(env, {"a": policy}, steps=1, batches=4, lag=lag):
        played.append(mark_of(batch))
        policy.mark.data += 1
    assert (played, env.get_attr("t")) == (marks, [4] * 3)  # No fifth batch was started.


def test_the_batch_under_way_survives_a_break_and_settings_show_in_the_one_after(env):
    collector = collect(env, steps=1, lag=1)
    next(iter(collector))
    assert env.get_attr("t") == [2] * 3
    env.set_attr("bonus", 5.0)
    batches = list(itertools.islice(collector, 2))
    assert [(int(one["a", "observation"].max()), int(one["next", "a", "reward"].max())) for one in batches] == [
        (1, 0),
        (2, 5),
    ]
    env.rollout(1)
    assert [int(one["a", "observation"].max()) for one in itertools.islice(collector, 3)] == [3, 0, 1]


def test_a_change_to_a_league_shows_after_the_batch_under_way(env):
    opponents = League(Marker(), learner_teams=[0])
    opponents.add("first", Marker(1))
    batches = iter(collect(env, opponents, steps=3, lag=1))
    next(batches)
    opponents.remove("first"), opponents.add("second", Marker(2))
    played = torch.cat([next(batches), next(batches)], 1)["a", "league", "policy"][0, :, 1]
    assert played.tolist() == [1, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_policy_that_samples_repeats_under_a_seed_and_resumes_exactly(env, lag):
    torch.manual_seed(0)
    collector = collect(env, {"a": sampling}, steps=5, batches=5, lag=lag)
    batches = iter(collector)
    first = next(batches), next(batches)
    state, generator = through_a_file(collector.state_dict()), torch.get_rng_state()
    rest = list(batches)
    (resumed := collect(env, {"a": sampling}, steps=5, batches=5, lag=lag)).load_state_dict(state)
    torch.set_rng_state(generator)
    for batch, expected in zip(resumed, rest, strict=True):
        assert_same(batch, expected)
    torch.manual_seed(0), env.set_seed(0)
    again = next(iter(collect(env, {"a": sampling}, steps=5)))
    assert_same(again.exclude("collector"), first[0].exclude("collector"))  # Episodes are numbered on.
    rows = torch.cat([batch["a", "action"].flatten(1) for batch in (*first, *rest)])
    assert len(rows.unique(dim=0)) == len(rows)


@pytest.mark.parametrize("games", [True, False])
def test_states_pass_between_the_two_kinds_with_the_batch_under_way(env, games):
    plain = collect(VectorEnv(Clock, 3, seed=0), league(), batches=6, policy_in_workers=False)
    expected = list(collect(VectorEnv(Clock, 3, seed=0), league(), batches=6, policy_in_workers=False))
    next(iter(plain))
    (ours := collect(env, league(), batches=6, lag=1)).load_state_dict(plain.state_dict())
    assert_same(next(iter(ours)), expected[1])
    plain.load_state_dict(through_a_file(ours.state_dict(games=games)))
    rest = list(plain)
    assert len(rest) == 4
    for batch, other in zip(rest[: 4 if games else 1], expected[2:], strict=False):
        assert_same(batch, other)
    assert bool(rest[1]["is_init"][:, 0].all()) != games


@linux_only
def test_batches_stay_valid_after_later_ones_a_fork_and_close():
    with VectorEnv(Clock, 600, num_workers=1, seed=0) as env:
        batches = iter(collect(env, {"a": Marker()}, steps=9))
        next(batches)
        kept = [next(batches)["a", "turns"] for _ in range(5)]
        copies, places = [one.clone() for one in kept], {next(batches)["done"].data_ptr() for _ in range(6)}
        shared, (reading, writing) = next(batches), os.pipe()
        expected = shared.clone()
        if not (child := os.fork()):
            os.read(reading, 1)
            os._exit(int((shared["a", "turns"].numpy() != expected["a", "turns"].numpy()).any()))
        del shared
        next(batches), next(batches), os.write(writing, b"!")
        assert os.waitpid(child, 0)[1] == 0
    assert all(map(torch.equal, kept, copies))
    assert (len(places), kept[0][0, :, 0].tolist()) == (1, [1, 2, 3, 0, 1, 2, 3, 0, 1])


def test_a_leagues_policy_gets_the_global_state():
    def critic(agents):
        return sampling(agents).set("seen", agents["state"])

    with VectorEnv("simple_spread_v4", 2, num_workers=1, return_state=True) as env:
        batch = next(iter(collect(env, League(critic))))
    assert torch.equal(batch["agent", "seen"][:, :, 0], batch["state"])


def by_a_module(agents):
    return importable_policies.by_globals(agents)


def by_an_import(agents):
    from importable_policies import NETWORK, SHIFT

    return agents.set("action", (NETWORK.bias.round().long() + SHIFT).expand(agents.shape).clone())


def test_a_policy_brings_what_it_names_of_importable_modules_and_classes(env, monkeypatch):
    ours = importable_policies
    policies = ours.by_globals, by_a_module, by_an_import, ours.ByGlobalInMethod(), ours.ByPropertyAndClass().act
    for policy in policies:
        batches = iter(collect(env, {"a": policy}))
        for bias, shift in (2, 0), (0, 0), (0, 1):
            ours.NETWORK.bias.data.fill_(bias)
            monkeypatch.setattr(ours, "SHIFT", shift)
            monkeypatch.setattr(ours.ByPropertyAndClass, "shift", shift)
            assert next(batches)["a", "action"].unique().tolist() == [bias + shift]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.jit.trace(torch.nn.Linear(1, 1), torch.zeros(1)),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1)),
        lambda: MultiAgentMLP(1, 1, 2, centralized=False, share_params=False, depth=1, num_cells=2),
    ],
)
def test_networks_that_pickle_oddly_play_with_their_weights(env, build):
    network, ones = build(), torch.ones(2, 1)

    def policy(agents):
        return sampling(agents).set("score", network(ones).sum().expand(agents.shape))

    for batch in collect(env, {"a": policy}, batches=2):
        assert batch["a", "score"].unique().tolist() == [network(ones).sum().item()]
        for weight in network.parameters():
            weight.data += 1


def test_a_compiled_module_plays_uncompiled_on_one_thread(env):
    def policy(agents):
        return compiled(agents).set("threads", torch.full(agents.shape, torch.get_num_threads()))

    compiled = torch.compile(Marker(2), backend=lambda *_: 1 / 0)
    batch = next(iter(collect(env, {"a": policy})))
    assert (mark_of(batch), batch["a", "threads"].unique().tolist()) == (2, [int(os.environ.get("OMP_NUM_THREADS", 1))])


def test_what_a_copy_writes_into_itself_is_lost_with_one_warning(env):
    class Learning(Marker):
        def forward(self, agents):
            self.mark.data += 1
            return super().forward(agents)

    with pytest.warns(UserWarning, match="Learning.mark") as caught:
        batches = list(collect(env, {"a": Learning()}, batches=2))
    assert (len(caught), batches[1]["a", "mark"][0, :, 0].tolist()) == (1, [1, 2, 3])


def holding(thing):
    return lambda agents: agents.set("thing", thing)


def test_a_policy_that_would_go_wrong_as_a_copy_is_refused(env):
    importable_policies.network()
    for policy, words in [
        (holding(env), "refers to a VectorEnv"),
        (holding(Collector(env, frames_per_batch=3)), "refers to a Collector"),
        (holding(torch.Generator()), "generator of its own"),
        (holding(np.random.default_rng()), "generator of its own"),
        (holding(random.Random()), "generator of its own"),
        (holding(threading.Lock()), "cannot be pickled"),
        (importable_policies.by_cache, "cached function network"),
        (importable_policies.Noisy(), "generator of its own"),
    ]:
        with refused(Exception, words):
            collect(env, {"a": policy})
    with refused(ValueError, "lazy layer"):
        next(iter(collect(env, {"a": torch.nn.LazyLinear(1)})))


def test_a_global_generator_is_the_workers_own(env):
    draw = np.random.random

    def policy(agents):
        return sampling(agents).set("noise", torch.from_numpy(draw(tuple(agents.shape))))

    assert len(torch.cat(list(collect(env, {"a": policy}, batches=2)))["a", "noise"].unique()) == 2 * 3 * 3 * 2


def test_options_that_cannot_work_are_refused(env):
    for source, options, words in [
        (VectorEnv(Clock, 3), {}, "needs workers"),
        (env, {"asynchronous": True}, "asynchronous"),
        (env, {"policy_in_workers": False, "lag": 1}, "needs policy_in_workers"),
        *((env, {"lag": lag}, "0 or 1") for lag in (2, -1, 0.5, "1", None)),
    ]:
        with refused(ValueError, words):
            collect(source, **options)
    with refused(ValueError, "needs workers"):
        Collector(PettingZooEnv(Clock), frames_per_batch=1, policy_in_workers=True)
