"""What earlier releases gave and saved, as they wrote it."""

import json
import pickle

import pytest
import torch
from released import PROGRAMS, STORED, digest, long
from saved import GAMES, rest_of_game, rest_of_training, training

from marlenv import MarlEnvError, MarlGroupMapType

DIGESTS = json.loads((STORED / "digests_0.1.json").read_text())


@pytest.mark.parametrize("name", PROGRAMS)
def test_seeded_data_is_as_released(name):
    assert digest(*PROGRAMS[name]()) == DIGESTS[name]


def test_released_pickles_load():
    things = pickle.loads((STORED / "objects_0.1.pickle").read_bytes())
    for name in ("env", "vector env"):
        assert digest(*long(things[name])) == DIGESTS[name]
    assert things["specs"].is_in(things["env"].reset())
    assert repr(things["specs"]) == repr(things["env"].observation_spec)
    assert (things["spec"].n, things["spec"].is_in(torch.tensor([8])), things["spec"].rand().shape) == (9, True, (1,))
    assert things["enum"] is MarlGroupMapType.ALL_IN_ONE_GROUP
    missing, lost = things["errors"]
    assert isinstance(missing, KeyError)
    assert isinstance(missing, MarlEnvError)
    assert (str(lost), lost.env_ids) == ("lost", [1, 3])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", GAMES)
def test_a_stored_snapshot_plays_on(name, version):
    saved, env = torch.load(STORED / f"format_{version}.pt"), GAMES[name]()
    assert rest_of_game(env, env.restore(saved["snapshots"][name])) == saved["digests"][name]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_training_run_goes_on(version):
    saved, parts = torch.load(STORED / f"format_{version}.pt"), training()
    for name, part in parts.items():
        part.load_state_dict(saved["states"][name])
    assert rest_of_training(parts, parts["collector"]) == saved["digests"]["training"]
