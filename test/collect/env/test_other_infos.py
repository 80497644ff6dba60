"""`other_infos()`, against the infos that bare PettingZoo gives."""

import os
import threading

import pytest
from envs import InTurn, Together
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

from marlenv import Collector, PettingZooEnv, VectorEnv, evaluate
from marlenv.interop.gymnasium import AgentEnv, agent_envs


class Chatty(ParallelEnv):
    """It changes one list for ever. On its second step it raises or exits, if a file says so."""

    possible_agents = ("a_0", 7)

    def __init__(self, length=3, fault=None):
        self.length, self.fault, self.log = length, fault, []

    def observation_space(self, agent):
        return Discrete(9)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.log[:] = list(self.possible_agents), 0, ["start"]
        return dict.fromkeys(self.agents, 0), {"a_0": {"level": "cave", "t": 0}, 7: {}}

    def step(self, actions):
        self.t += 1
        if self.t == 2 and self.fault and self.fault.exists():
            how = self.fault.read_text()
            self.fault.unlink()
            os._exit(1) if how == "exit" else 1 / 0
        self.log.append(f"move {self.t}")
        over = dict.fromkeys(self.agents, self.t == self.length)
        self.agents = [agent for agent in self.agents if not over[agent]]
        infos = {"a_0": {"t": self.t, "deep": {"log": self.log}, "none": None}, 7: f"at {self.t}", "sky": "blue"}
        return dict.fromkeys(over, self.t), {}, over, {}, infos


def chatty(lengths=(2, 3, 4), **options):
    tasks = [lambda length=length: Chatty(length) for length in lengths]
    return VectorEnv(tasks, len(tasks), group_map={"a": ["a_0", 7]}, seed=0, **options)


def from_bare_env(start, steps, lengths=(2, 3, 4)):
    """The other infos of `steps` steps of a long run, from step `start` on."""
    expected = []
    for env_id, length in enumerate(lengths):
        env = Chatty(length)
        for step in range(-start, steps):
            given = []
            if not getattr(env, "agents", None):
                given.append(("a_0", "level", env.reset()[1]["a_0"]["level"]))
            infos = env.step({})[4]
            given += [(None, "sky", infos["sky"]), ("a_0", ("deep", "log"), [*infos["a_0"]["deep"]["log"]])]
            expected += [(env_id, step, *info) for info in [*given, (7, None, infos[7])] if step >= 0]
    return expected


@pytest.fixture(scope="module")
def with_workers():
    with chatty(num_workers=2) as venv:
        yield venv


def test_each_call_lists_its_own():
    env = PettingZooEnv(Chatty, length=2, group_map={"a": ["a_0", 7]})
    assert env.other_infos() == []
    td = env.reset()
    assert env.other_infos() == [(0, 0, "a_0", "level", "cave")]
    td = env.step_and_maybe_reset(env.rand_action(td))[1]
    assert env.other_infos() == from_bare_env(0, 1, [2])[1:]
    env.step_and_maybe_reset(env.rand_action(td))
    assert env.other_infos() == [*from_bare_env(1, 1, [2]), (0, 1, "a_0", "level", "cave")]
    env.rollout(9)
    assert env.other_infos() == from_bare_env(0, 2, [2])
    env.rollout(5, break_when_any_done=False)
    assert env.other_infos() == from_bare_env(0, 5, [2])
    assert env.other_infos()[0]._fields == ("env_id", "step", "agent", "key", "value")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [None, {}, {"asynchronous": True}, {"policy_in_workers": True}, {"policy_in_workers": True, "lag": 1}]
)
def test_batches_have_the_same_however_they_are_played(with_workers, options):
    venv = chatty() if options is None else with_workers
    for number, _ in enumerate(Collector(venv, frames_per_batch=12, total_frames=36, **options or {})):
        assert venv.other_infos() == from_bare_env(4 * number, 4)
        if number == 0:
            evaluate(venv, episodes=3)
            assert venv.other_infos() == from_bare_env(0, 4)


def test_recv_lists_those_of_the_envs_that_it_returns(with_workers):
    td = with_workers.rand_action(with_workers.reset())
    with_workers.send(td[2:])
    with_workers.step(td[:1])
    stepped = [info for info in from_bare_env(0, 1) if info[3] != "level"]
    assert with_workers.other_infos() == stepped[:3]
    with_workers.recv()
    assert with_workers.other_infos() == stepped[6:]


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_a_restore_adds_none_and_what_cannot_be_pickled_becomes_text(workers):
    def game():
        return Together(["a_0"], tell=lambda agent, t: {"lock": threading.Lock(), "at": f"{t}"})

    with PettingZooEnv(game) if workers is None else VectorEnv(game, 1, num_workers=workers) as env:
        env.rollout(2)
        snapshot = env.snapshot()
        env.reset()
        td = env.restore(snapshot)
        assert env.other_infos()[1:] == [(0, 0, "a_0", "at", "0")]
        env.step(env.rand_action(td))
        lock, at = env.other_infos()
        assert ("_thread.lock" in lock.value, at.value) == (True, "3")


@pytest.mark.slow
@pytest.mark.parametrize(("how", "workers"), [("raise", 0), ("exit", 1)])
def test_a_failed_step_has_none_and_the_next_episode_has_its_own(tmp_path, how, workers):
    options = {"fault": tmp_path / "fault", "group_map": {"a": ["a_0", 7]}}
    with VectorEnv(Chatty, 1, num_workers=workers, on_failure="restart", **options) as venv:
        options["fault"].write_text(how)
        assert venv.rollout(4, break_when_any_done=False)["next", "failed"].flatten().tolist() == [0, 1, 0, 0]
        again = [(0, step + 2, *rest) for _, step, *rest in from_bare_env(0, 2, [3])]
        assert venv.other_infos() == from_bare_env(0, 1, [3]) + again


def test_a_turn_based_env_lists_each_once_a_step():
    env = PettingZooEnv(InTurn(tell=lambda agent, t: {"at": f"{t}"}, announce=lambda t: {"sky": f"{t}"}))
    env.rollout(9)
    expected = [(max(t - 1, 0), str(agent), f"{t}") for t in range(5) for agent in (None, "a_0", "a_1")]
    assert sorted((info.step, str(info.agent), info.value) for info in env.other_infos()) == sorted(expected)


def test_they_can_be_turned_off():
    venv = chatty(info_spaces=False)
    venv.rollout(2)
    assert venv.other_infos() == []


@pytest.mark.parametrize("threads", [False, True])
def test_a_gymnasium_agent_gets_its_whole_info(threads):
    log = []

    def tell(agent, t):
        log[:] = [t]
        return {"t": t, 3: None, "log": log, "deep": {"why": "x" * t}} | ({"won": True} if t == 4 else {})

    game = Together(["a_0"], tell=tell)
    env = agent_envs(game)["a_0"] if threads else AgentEnv(game, "a_0")
    infos = [env.reset()[1], *(env.step(0)[4] for _ in range(4))]
    assert [repr(info) for info in infos] == [repr(tell("a_0", t)) for t in range(5)]
