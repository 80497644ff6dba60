"""What the author of a batched env is told about each mistake."""

import numpy as np
import pytest
from batched_envs import Race, Sticks
from gymnasium.spaces import Box, Dict, Discrete, Text
from helpers import refused

from marlenv import BatchedEnv, PettingZooEnv, VectorEnv, WorkerError


class Blank(BatchedEnv):
    """Does `act(self, ids)` on each step."""

    def __init__(self, act=None, agents=("a_0", "a_1"), seen=None, moves=None, **declared):
        super().__init__(agents, seen or Box(0, 1, (3,)), moves or Discrete(2), **declared)
        self.act = act

    def reset(self, ids, options):
        pass

    def step(self, ids):
        return self.act(self, ids)


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"agents": []}, "each agent once"),
        ({"agents": 2}, "each agent once"),
        ({"agents": ["a", "a"]}, "each agent once"),
        ({"agents": [["a"], ["b"]]}, "each agent once"),
        ({"seen": (3,)}, "must be a gymnasium space"),
        ({"seen": {"a_0": Discrete(2)}}, "Give one for each agent"),
        ({"seen": Dict(word=Text(3))}, "holds a Text"),
        ({"arrays": ["board"]}, "dict by name"),
        ({"arrays": {"reward": 0}}, "cannot be called 'reward'"),
        ({"arrays": {"step": 0}}, "cannot be called 'step'"),
        ({"arrays": {"_declaration": 0}}, "cannot be called"),
        ({"arrays": {"board": "empty"}}, "for 'board'"),
        ({"arrays": {"board": [[0], [0, 0]]}}, "for 'board'"),
        ({"arrays": {"act": 0}}, "assigns to self.act"),
        ({"turn_based": "no"}, "True or False"),
        ({"info_spaces": {"why": Text(3)}}, "holds a Text"),
        ({"info_spaces": {"won": 3}}, "won"),
        ({"info_spaces": {None: bool}}, "None"),
        ({"reward_space": Discrete(2)}, "Box of shape (k,)"),
        ({"reward_space": Box(0, 1, (0,))}, "Box of shape (k,)"),
        ({"state_space": (3,)}, "state_space"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, words):
    with refused(Exception, words):
        PettingZooEnv(lambda: Blank(**declared))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"probe_steps": 3}, "probe_steps"),
        ({"return_state": True}, "no state_space"),
        ({"parallel": False}, "simultaneous"),
        ({"info_spaces": {"sprinted_home": float}}, "says otherwise"),
    ],
)
def test_an_option_that_makes_no_sense_is_refused(options, words):
    for make in (lambda: PettingZooEnv(Race, **options), lambda: VectorEnv(Race, 2, **options)):
        with refused(Exception, words):
            make()


def wrong_shape(env, ids):
    env.observation[ids] = np.zeros((len(ids), 4))


def fraction_added(env, ids):
    env.count[ids] += 0.5


def extra_index(env, ids):
    env.reward[ids, 0, 0] = 1


def replaced(env, ids):
    env.reward = np.ones((len(ids), 2))


def replaced_info(env, ids):
    env.info["won"] = True


def unasked_state(env, ids):
    env.state[ids] = 1


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (wrong_shape, ["Blank.step", "env.observation[ids] =", "self.observation is float32 of shape (1, 2, 3)"]),
        (fraction_added, ["self.count is int64 of shape (1,)"]),
        (extra_index, ["self.reward is float64 of shape (1, 2)"]),
        (replaced, ["self.reward[ids] = ..."]),
        (replaced_info, ["['won'][ids] = ..."]),
        (unasked_state, ["return_state=True"]),
        (lambda env, ids: env.observation[ids], ["Return nothing"]),
    ],
)
def test_a_wrong_write_names_the_array(act, words):
    declared = {"arrays": {"count": 0}, "info_spaces": {"won": bool}, "state_space": Discrete(2)}
    with refused(ValueError, *words):
        PettingZooEnv(lambda: Blank(act, **declared)).rollout(1)


def test_the_shapes_reach_the_user_of_a_vector_env():
    with refused(WorkerError, "(5,4)", "self.observation is float32 of shape (5, 2, 3)"):
        VectorEnv(Blank, 5, act=wrong_shape).rollout(1)


def test_another_error_stays_itself_and_gains_the_shapes():
    with pytest.raises(IndexError) as caught:
        PettingZooEnv(Blank, act=lambda env, ids: env.action[ids, 2]).rollout(1)
    assert "self.action is int64 of shape (1, 2)" in caught.value.__notes__[0]


@pytest.mark.parametrize(("name", "words"), [("turn", "turn_based=True"), ("action_mask", "has_action_mask=True")])
def test_an_undeclared_array_names_its_declaration(name, words):
    with refused(AttributeError, words):
        PettingZooEnv(Blank, act=lambda env, ids: getattr(env, name)).rollout(1)


@pytest.mark.parametrize("turn", [-1, 2, 2**63 - 1])
def test_the_turn_must_go_to_an_agent_in_the_game(turn):
    with refused(ValueError, f"`turn` to {turn}"):
        PettingZooEnv(Blank, act=lambda env, ids: env.turn.fill(turn), task_kwargs={"turn_based": True}).rollout(1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_late_reward_is_in_the_data(compiled):
    def act(env, ids):
        env.reward[ids], env.terminated[ids, 0] = 1, True

    data = PettingZooEnv(Blank, act=act, compiled=compiled).rollout(3)
    assert data["next", "a", "reward"].sum(0).tolist() == [[3], [3]]


def test_one_instance_serves_one_env():
    class Forgetful(Sticks):
        def __init__(self):
            pass

    PettingZooEnv(game := Sticks())
    with refused(ValueError, "in use"):
        PettingZooEnv(game)
    with refused(ValueError, "super().__init__"):
        PettingZooEnv(Forgetful)
    with refused(ValueError, "one task"):
        VectorEnv([Sticks, Race], 2)
