"""What earlier releases gave and saved, as they wrote it."""

import io
import json
import lzma
import pickle

import pytest
import released_0_2 as second
import released_0_3 as third
import torch
from released import PROGRAMS, STORED, digest, long
from saved import GAMES, rest_of_game, rest_of_training, training

from marlenv import MarlEnvError, MarlGroupMapType, VectorEnv

pytestmark = pytest.mark.slow

DIGESTS = json.loads((STORED / "digests_0.1.json").read_text())
SECOND = json.loads((STORED / "digests_0.2.json").read_text())
THIRD = json.loads((STORED / "digests_0.3.json").read_text())
MENDED = {"credit"}  # Its advantages were biased. The programs "turns" and "advantages" of 0.3 hold what was right.


def unpacked(name):
    return lzma.decompress((STORED / name).read_bytes())


@pytest.mark.parametrize("name", PROGRAMS)
def test_seeded_data_is_as_released(name):
    assert digest(*PROGRAMS[name]()) == DIGESTS[name]


def test_released_pickles_load():
    things = pickle.loads((STORED / "objects_0.1.pickle").read_bytes())
    for name in ("env", "vector env"):
        assert digest(*long(things[name])) == DIGESTS[name]
    assert things["specs"].is_in(things["env"].reset())
    today = things["env"].observation_spec
    assert set(today.keys(True, True)) - set(things["specs"].keys(True, True)) == {"episode_step", "episode_seed"}
    assert all(repr(spec) == repr(today[key]) for key, spec in things["specs"].items(True, True))
    assert (things["spec"].n, things["spec"].is_in(torch.tensor([8])), things["spec"].rand().shape) == (9, True, (1,))
    assert things["enum"] is MarlGroupMapType.ALL_IN_ONE_GROUP
    missing, lost = things["errors"]
    assert isinstance(missing, KeyError)
    assert isinstance(missing, MarlEnvError)
    assert (str(lost), lost.env_ids) == ("lost", [1, 3])


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", GAMES)
def test_a_stored_snapshot_plays_on(name, version):
    saved, env = torch.load(STORED / f"format_{version}.pt"), GAMES[name]()
    assert rest_of_game(env, env.restore(saved["snapshots"][name])) == saved["digests"][name]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_training_run_goes_on(version):
    saved, parts = torch.load(STORED / f"format_{version}.pt"), training()
    for name, part in parts.items():
        part.load_state_dict(saved["states"][name])
    assert rest_of_training(parts, parts["collector"]) == saved["digests"]["training"]


@pytest.mark.parametrize("name", sorted(second.PROGRAMS.keys() - MENDED))
def test_seeded_data_is_as_in_0_2(name):
    assert second.coarse(second.PROGRAMS[name]()) == SECOND["programs"][name]


def test_pickles_of_0_2_do_what_they_did():
    things = pickle.loads(unpacked("objects_0.2.pickle.xz"))
    assert {name: second.USES[name](thing) for name, thing in things.items()} == SECOND["objects"]
    assert things["specs"].is_in(things["twin"].reset())
    assert things["enum"] is MarlGroupMapType.ONE_GROUP_PER_AGENT
    assert things["errors"][-1].env_ids == [1, 3]


@pytest.fixture(scope="module")
def saved_twins():
    return torch.load(io.BytesIO(unpacked("twins_0.2.pt.xz")))


@pytest.mark.parametrize("name", second.TWINS)
def test_a_twin_starts_and_goes_on_as_in_0_2(name, saved_twins):
    saved, env = saved_twins[name], second.twin(name, seed=1)
    found = {"start": second.coarse([next(iter(second.run_of(env, name)))])}
    env = second.twin(name, seed=2)
    found["game"] = second.play_on(env, name, env.restore(saved["snapshot"]))
    run = second.run_of(env, name)
    run.load_state_dict(saved["state"])
    assert found | {"run": second.coarse(run)} == SECOND["twins"][name]


@pytest.mark.parametrize("name", third.PROGRAMS)
def test_seeded_data_is_as_in_0_3(name):
    assert second.coarse(third.PROGRAMS[name]()) == THIRD["programs"][name]


def test_pickles_of_0_3_do_what_they_did():
    things = pickle.loads(unpacked("objects_0.3.pickle.xz"))
    assert {name: second.USES[name](thing) for name, thing in things.items()} == THIRD["objects"]


@pytest.fixture(scope="module")
def saved():
    return torch.load(io.BytesIO(unpacked("saved_0.3.pt.xz")))


@pytest.mark.parametrize("task", third.TASKS)
def test_a_task_starts_and_goes_on_as_in_0_3(task, saved):
    games, env = saved["games"][task], third.made(task, seed=2)
    found = {"start": second.coarse([next(iter(third.run_of(third.made(task, seed=1), task)))])}
    found["game"] = third.to_the_end(env, env.restore(games["snapshot"]))
    run = third.run_of(env, task)
    run.load_state_dict(games["state"])
    assert found | {"run": second.coarse(run)} == THIRD["games"][task]


@pytest.mark.parametrize("task", third.TASKS)
def test_a_state_goes_on_with_its_games_under_the_other_reseed(task, saved):
    runs = []
    for seed, reseed in [(1, third.TASKS[task][0]["reseed"])] + [
        (one, not third.TASKS[task][0]["reseed"]) for one in (2, 3)
    ]:
        run = third.run_of(third.made(task, seed, reseed=reseed), task)
        run.load_state_dict(saved["games"][task]["state"])
        runs.append(torch.cat(list(run), 1))
    as_saved, other, again = runs
    assert (other == again).all()
    assert ((other["episode_seed"][other["is_init"][..., 0]] >= 0) == reseed).all()
    first = as_saved["is_init"][..., 0].cumsum(1) == 0  # The steps of the saved games.
    assert (as_saved[first] == other[first]).all()
    assert torch.equal(as_saved["episode_step"] == 0, as_saved["is_init"][..., 0])


def test_the_stored_runs_of_0_3_go_on(saved):
    states, parts = saved["runs"], third.training(reseed=False)
    for name, part in parts.items():
        part.load_state_dict(states["training"][name])
    found = {"training": third.rest_of_training(parts, parts["collector"])}
    with VectorEnv("tictactoe_v3", 2, num_workers=1) as env:
        for name, run in ("with settings", third.with_settings(reseed=False)), ("lagged", third.lagged(env)):
            run.load_state_dict(states[name])
            found[name] = second.coarse(run)
    assert found == THIRD["runs"]
