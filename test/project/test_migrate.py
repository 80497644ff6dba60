"""The names in pickles: those that releases wrote still resolve, and new ones are names that stay."""

import functools
import importlib
import lzma
import pickle
import pickletools

import cloudpickle
import pytest
import torch
from gymnasium.spaces import Discrete
from helpers import run_python
from released import STORED
from tensordict.nn import TensorDictModule

import marlenv
from marlenv import _errors, migrate

# What the pickles of 0.1, 0.2 and 0.3 name, as `globals_in` found by pickling public objects with each release.
RELEASED = """
_errors:ActionError _errors:ArgumentError _errors:ArgumentTypeError _errors:EnvAttributeError _errors:EnvDataError
_errors:EnvStateError _errors:MarlEnvError _errors:MissingPackageError _errors:NotDiscreteError _errors:SpecKeyError
_errors:SnapshotIndexError _errors:TooLargeError _errors:UnknownNameError _errors:WorkerError _pickling:_cached
batched.declaration:Declaration batched.env:BatchedEnv collect.collector:Collector collect.evaluation:evaluate
env.base:EnvBase env.checks:check_env_specs env.mdp:step_mdp env.pickling:_make env.pickling:with_options
env.single:PettingZooEnv env.specs:CompositeSpec env.specs:Spec env.store:Store env.table:TensorTable
env.vector:VectorEnv fast.pistonball:_AllAtOnce fast.pistonball:_Game fast.pistonball:env fast.pistonball:parallel_env
interop.gymnasium._agent_env:AgentEnv interop.gymnasium._threads:agent_envs interop.torchrl._action_spec:ActionSpec
interop.torchrl._adapter:Adapter interop.torchrl._adapter:_remade interop.torchrl._adapter:to_torchrl
interop.torchrl._drop_in:PettingZooEnv interop.torchrl._drop_in:PettingZooWrapper
interop.torchrl._random:LegalRandomPolicy layout.info_keys:Slot layout.leaves:Leaf layout.leaves:Role
layout.options:MarlGroupMapType league.league:League league.lineups:Rules league.members:Member league.register:Register
league.register:Roll league.tournaments:TournamentResult league.tournaments:tournament learn.advantages:Estimator
learn.advantages:gae learn.backlog:Backlog learn.collector:Collector learn.episodes:EpisodeStats
learn.evaluation:evaluate learn.league:League learn.lineups:Rules learn.members:Member learn.sequences:agent_sequences
learn.tournaments:TournamentResult learn.tournaments:tournament learn.transitions:AgentTransitions
learn.whole:WholeEpisodes sim.leaves:Leaf sim.options:MarlGroupMapType tasks.recipes:_do_nothing tensors.memory:Lender
tensors.table:TensorTable
""".split()  # noqa: SIM905
PUBLIC = {"marlenv", "marlenv.migrate", "marlenv.interop.gymnasium", "marlenv.interop.torchrl"}


def globals_in(stored):
    """The modules and names of marlenv's in a pickle, and in the pickles within it."""
    found, seen, memo = set(), [], []
    for code, value, _ in pickletools.genops(stored):
        if code.name == "MEMOIZE":
            memo.append(seen[-1])
        elif code.name != "FRAME":
            if code.name == "STACK_GLOBAL" and seen[-2].partition(".")[0] == "marlenv":
                found.add((seen[-2], seen[-1]))
            if isinstance(value, bytes) and value[:2] in (b"\x80\x04", b"\x80\x05") and value.endswith(b"."):
                found |= globals_in(value)
            seen.append(memo[value] if code.name.endswith("GET") else value)
    return found


def public_objects():
    from pettingzoo.classic import tictactoe_v3

    from marlenv.interop import gymnasium, torchrl

    class Mine(marlenv.BatchedEnv):
        def reset(self, ids): ...
        def step(self, ids): ...

    env = marlenv.VectorEnv("tictactoe_v3", 2, seed=0, group_map=marlenv.MarlGroupMapType.ALL_IN_ONE_GROUP)
    env.set_options({"level": 1})
    batch = env.rollout(3)
    tools = [marlenv.AgentTransitions("agents"), marlenv.EpisodeStats(), marlenv.WholeEpisodes()]
    for tool in tools:
        tool(batch)
    league = marlenv.League(TensorDictModule(torch.nn.Sequential(torch.nn.Linear(1, 1)), ["in"], ["out"]))
    league.freeze("first")
    adapter = torchrl.to_torchrl(env)
    return [
        [getattr(module, name) for module in (marlenv, gymnasium, torchrl) for name in module.__all__],
        [env, env.snapshot(), env.observation_spec, env.other_infos(), league, tools],
        [marlenv.PettingZooEnv(tictactoe_v3.env()), marlenv.PettingZooEnv(functools.cache(lambda: tictactoe_v3.env()))],
        [marlenv.AgentTransitions("agents", gamma=0.9, lmbda=0.9), _errors.ArgumentError("bad")],
        [adapter, adapter.specs, torchrl.LegalRandomPolicy(adapter), gymnasium.AgentEnv("tictactoe_v3", "player_1")],
        Mine(["a"], Discrete(2), Discrete(2), info_spaces={"score": Discrete(2)}),
        marlenv.tournament(marlenv.VectorEnv("tictactoe_v3", 2, seed=0), {"a": None, "b": None}, episodes=2),
    ]


@pytest.mark.parametrize("stored", RELEASED)
def test_a_name_that_a_release_stored_is_found(stored):
    if "torchrl" in stored:
        pytest.importorskip("torchrl")
    module, name = stored.split(":")
    assert callable(pickle.loads(f"cmarlenv.{module}\n{name}\n.".encode()))


def test_new_pickles_name_only_paths_that_stay():
    pytest.importorskip("torchrl")
    found = globals_in(cloudpickle.dumps(public_objects()))
    assert {("marlenv", "VectorEnv"), ("marlenv.migrate", "Member"), ("marlenv.migrate", "with_settings")} <= found
    assert {(module, name) for module, name in found if module not in PUBLIC} == set()
    assert all(callable(getattr(importlib.import_module(module), name)) for module, name in found)


def test_every_home_has_its_name():
    pytest.importorskip("torchrl")
    assert all(callable(getattr(migrate, name)) for name, home in migrate._HOMES.items() if "benchmarl" not in home)


def test_an_old_module_is_gone_and_has_only_what_was_stored():
    for name in migrate._OLD_MODULES:
        assert isinstance(importlib.import_module(f"marlenv.{name}").__loader__, migrate.OldModules), name
    assert not hasattr(importlib.import_module("marlenv.env.vector"), "Collector")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("marlenv.env.never")


def test_the_tools_of_0_1_go_on_with_their_open_turns_and_episodes():
    for tool, batch, then in pickle.loads(lzma.decompress((STORED / "tools_0.1.pickle.xz").read_bytes())):
        assert len(then) > 2
        assert (tool(batch).select(*then.keys(True, True)) == then).all()


def test_an_error_comes_back_as_it_was():
    errors = [_errors.SpecKeyError("key"), _errors.WorkerError("lost", [1]), _errors.MissingPackageError("none")]
    for error in errors:
        error.add_note("a note")
        again = pickle.loads(pickle.dumps(error))
        assert (type(again), again.args, vars(again)) == (type(error), error.args, vars(error))


def test_importing_the_package_loads_only_migrate():
    code = "import sys, marlenv; print(*sorted(m for m in sys.modules if m.startswith(('marlenv', 'torch', 'numpy'))))"
    assert run_python("-c", code).stdout.split() == ["marlenv", "marlenv.migrate"]
