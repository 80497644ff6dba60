"""`Collector(policy_in_workers=True)` while nothing goes wrong."""

import itertools
import os
import random
import threading

import importable_config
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
from marlenv.collect.workers import saved_policy

pytestmark = pytest.mark.slow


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
    with VectorEnv(Clock, 4096, num_workers=1, seed=0) as env:
        batches = iter(collect(env, {"a": Marker()}, steps=9))
        next(batches)
        kept = [next(batches)["a", "turns"] for _ in range(5)]
        copies, places = [one.clone() for one in kept], {next(batches)["a", "turns"].data_ptr() for _ in range(6)}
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
    return agents.set(
        "action", (importable_config.NETWORK.bias.round().long() + importable_config.SHIFT).expand(agents.shape).clone()
    )


def by_an_import(agents):
    from importable_policies import SHIFT

    return agents.set("action", torch.full(agents.shape, SHIFT))


def test_a_policy_brings_what_it_names_of_importable_modules_and_classes(env, monkeypatch):
    ours = importable_policies
    policies = ours.by_globals, by_a_module, ours.ByGlobalInMethod(), ours.ByPropertyAndClass().act
    for policy in policies:
        batches = iter(collect(env, {"a": policy}))
        for bias, shift in (2, 0), (0, 0), (0, 1):
            ours.NETWORK.bias.data.fill_(bias)
            monkeypatch.setattr(ours, "SHIFT", shift), monkeypatch.setattr(importable_config, "SHIFT", shift)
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


def test_a_compiled_module_plays_uncompiled(env):
    compiled = torch.compile(Marker(2), backend=lambda *_: 1 / 0)
    assert mark_of(next(iter(collect(env, {"a": compiled})))) == 2


def test_a_worker_plays_on_one_thread(env):
    def policy(agents):
        assert os.getpid() == parent or torch.get_num_threads() == int(os.environ.get("OMP_NUM_THREADS", 1))
        return sampling(agents)

    parent = os.getpid()
    assert next(iter(collect(env, {"a": policy}))).shape == (3, 3)


def scoring(score):
    return lambda agents: sampling(agents).set("score", torch.full(agents.shape, float(score())))


def scored(network):
    return lambda agents: sampling(agents).set("score", network(agents["observation"].float()))


def hooked():
    network = torch.compile(torch.nn.Linear(1, 3), backend="eager")
    network.register_forward_pre_hook(lambda _, given: (given[0] / 255,))
    return network


def with_a_view():
    features = torch.zeros(3)
    newest = features[:1]
    return lambda seen: (newest.fill_(2), seen * features.sum())[1]


def ensemble():
    members = [torch.nn.Linear(1, 3) for _ in range(3)]
    (weights, _), base = torch.func.stack_module_state(members), torch.nn.Linear(1, 3, device="meta")
    return lambda seen: torch.vmap(lambda own: torch.func.functional_call(base, own, (seen,)))(weights).mean(0)


def parallel():
    return torch.nn.DataParallel(torch.nn.Linear(1, 3))


@pytest.mark.parametrize("build", [hooked, with_a_view, ensemble, parallel, lambda: lambda seen: seen[..., :1] * 2])
def test_a_network_gives_what_it_does_in_the_parent(env, build):
    network = build()
    batch = next(iter(collect(env, {"a": scored(network)})))
    assert batch["a", "score"].any()
    torch.testing.assert_close(batch["a", "score"], network(batch["a", "observation"].float()))


def test_a_distributed_network_plays_as_its_module(env):
    from torch.testing._internal.distributed.fake_pg import FakeStore  # A process group that opens no socket.

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 3))
        batch = next(iter(collect(env, {"a": scored(network)})))
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(batch["a", "score"], network.module(batch["a", "observation"].float()))
    assert "forward" not in vars(network)


def test_a_class_whose_init_reads_a_global_follows_the_parent(env, monkeypatch):
    shifted = importable_policies.Shifted
    batches = iter(collect(env, {"a": scoring(lambda: shifted().value)}))
    for shift in 1, 2:
        monkeypatch.setattr(importable_policies, "SHIFT", shift)
        assert next(batches)["a", "score"].unique().tolist() == [shift]


def test_sending_a_policy_leaves_the_envs_class_alone():
    class Game(Clock):
        ACTIONS, pay = 3, 1.0

        @classmethod
        def paid(cls, ids, pay=None):
            cls.pay = pay or cls.pay
            return [cls.pay] * len(ids)

    with VectorEnv(Game, 2, num_workers=1) as env:
        env.call("paid", 5.0)
        next(iter(collect(env, {"a": scoring(lambda: Game.ACTIONS)})))
        assert set(env.call("paid")) == {5.0}


@pytest.mark.parametrize("lag", [0, 1])
def test_a_copy_that_comes_to_answer_otherwise_is_refused(env, lag, monkeypatch):
    batches = iter(collect(env, {"a": scoring(lambda: importable_policies.settings().epsilon)}, lag=lag))
    next(batches)
    monkeypatch.setattr(importable_policies.settings(), "epsilon", 0.5)
    if lag:
        assert next(batches)["a", "score"].unique().tolist() == [1]
    with refused(ValueError, "policy_in_workers", "answers otherwise", "score"):
        next(batches)


def test_what_a_copy_would_find_for_itself_is_refused_and_moves_no_generator(env, monkeypatch):
    monkeypatch.setattr(importable_policies, "SHIFT", 1)
    (opponents := League(sampling, learner_teams=[0])).add("other", importable_policies.by_cache)
    importable_policies.network(), importable_policies.NOISE.random()
    state = importable_policies.NOISE.bit_generator.state
    for policy in {"a": importable_policies.Noisy()}, {"a": by_an_import}, opponents:
        with refused(ValueError, "policy_in_workers", "otherwise"):
            next(iter(collect(env, policy)))
    assert importable_policies.NOISE.bit_generator.state == state


class Decaying(Marker):
    epsilon = 1.0

    def forward(self, agents):
        self.epsilon *= 0.9
        return super().forward(agents)


def test_a_policy_that_changes_itself_is_refused_and_stays_as_it_was(env):
    norm, decaying = torch.nn.BatchNorm1d(1), Decaying()
    for policy in scored(lambda seen: norm(seen.reshape(-1, 1)).reshape(seen.shape)), decaying:
        with refused(ValueError, "policy_in_workers", "changed itself"):
            next(iter(collect(env, {"a": policy})))
    assert (decaying.epsilon, int(norm.num_batches_tracked)) == (1, 0)


@pytest.mark.parametrize("lag", [0, 1])
def test_the_check_allows_a_last_output_and_leaves_no_trace(env, lag):
    class Keeping(Marker):
        def forward(self, agents):
            self.last = torch.rand(agents.shape) + np.random.random() + random.random()
            return super().forward(agents).set("noise", self.last)

    def draws_after(policy):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        assert len(list(collect(env, policy, batches=3, lag=lag))) == 3
        return torch.rand(()).item(), np.random.random(), random.random()

    assert draws_after({"a": (policy := Keeping())}) == draws_after(None)
    assert not hasattr(policy, "last")


def test_an_opponent_is_sent_again_only_when_it_has_changed(env, monkeypatch):
    (opponents := League(Marker(), learner_teams=[0])).add("other", other := Marker(1))
    packed, pack = [], saved_policy.save
    monkeypatch.setattr(saved_policy, "save", lambda policy, *how: packed.append(policy) or pack(policy, *how))
    batches = iter(collect(env, opponents, steps=4))
    actions = [next(batches)["a", "action"][0, 0, 1].item() for _ in range(2)]
    other.mark.numpy()[...] = 2  # Torch counts no such write.
    actions.append(next(batches)["a", "action"][0, 0, 1].item())
    assert (actions, packed.count(other)) == ([1, 1, 0], 2)


def test_a_frozen_copy_is_looked_at_again_only_if_it_could_have_changed(env, monkeypatch):
    class Tagged(Marker):
        tag = 0

    (opponents := League(Tagged(1), learner_teams=[0])).freeze("old")
    batches, seen, describe = iter(collect(env, opponents, steps=4)), [], saved_policy.describe
    monkeypatch.setattr(saved_policy, "describe", lambda policy: seen.append(policy) or describe(policy))

    def action_and_looks():
        seen.clear()
        return next(batches)["a", "action"][0, 0, 1].item(), sum(one is not opponents["learner"] for one in seen)

    assert [action_and_looks(), action_and_looks()] == [(1, 1), (1, 0)]
    Tagged.tag = 1  # The copy shares its class.
    assert [action_and_looks(), action_and_looks()] == [(1, 1), (1, 0)]
    mark = opponents["old"].mark.numpy()
    assert action_and_looks() == (1, 1)
    mark[...] = 2
    assert action_and_looks() == (0, 1)


def holding(thing):
    return lambda agents: agents.set("thing", thing)


def test_a_policy_that_would_go_wrong_as_a_copy_is_refused(env):
    for policy, words in [
        (holding(env), "refers to a VectorEnv"),
        (holding(Collector(env, frames_per_batch=3)), "refers to a Collector"),
        (holding(torch.Generator()), "generator of its own"),
        (holding(np.random.default_rng()), "generator of its own"),
        (holding(random.Random()), "generator of its own"),
        (holding(threading.Lock()), "cannot be pickled"),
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
