"""From a task's name and arguments to one of OpenSpiel's games, or to the reason why there is none."""

import difflib
import functools
import importlib
import importlib.util
import json
import numbers
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError, ArgumentTypeError, MissingPackageError
from marlenv.envs.other.openspiel import trial

PREFIX = "openspiel/"
PACKAGE = "open-spiel"

Parameters = dict[str, Any]
"""A game in OpenSpiel's own form: its parameters, and its name under "name". A parameter may be a game too."""

_SEEDS = ("rng_seed", "seed")  # What the games call the seed of a generator of their own.
_TRIAL_SECONDS = 60
_KINDS = {bool: "True or False", int: "an int", float: "a number", str: "a str", dict: "a game, such as 'kuhn_poker'"}


def names() -> list[str]:
    """The games that declare a tensor to observe and have players who move. Empty without OpenSpiel."""
    if importlib.util.find_spec("pyspiel") is None:
        return []
    return sorted(kind.short_name for kind in _pyspiel().registered_games() if _obstacle(kind) is None)


def parse(text: str, arguments: Mapping[str, Any]) -> Parameters:
    """The game for a name such as `leduc_poker` or `leduc_poker(players=3)`, and further parameters."""
    name, written = _read(text.strip())
    if twice := sorted(written.keys() & arguments.keys()):
        raise ArgumentError(f"{twice} are given both in the name {text!r} and as keywords. Give each once.")
    kind = _type_of(name)
    defaults, game = kind.parameter_specification, {"name": name}
    for key, value in {**written, **arguments}.items():
        if key not in defaults:
            raise ArgumentTypeError(
                f"OpenSpiel's {name!r} has no parameter {key!r}.{_suggestion(key, defaults)} "
                f"It has: {', '.join(sorted(defaults)) or 'none'}."
            )
        if key == "rng_seed":
            raise ArgumentError(f"Chance in {name!r} comes from the episode's seed. Pass seed= in place of rng_seed=.")
        if key in written and not isinstance(defaults[key], str):
            value = _literal(value)
        game[key] = _as_kind_of(defaults[key], value, f"Parameter {key!r} of {name!r}")
    return game


def load(game: Parameters) -> Any:
    """The `pyspiel.Game`."""
    return _pyspiel().load_game(*_split(game))


def has_generator(game: Parameters) -> bool:
    """Whether the game, or one inside it, may draw from a generator of its own, which outlives an episode."""
    return bool(_seed_names(game)) or any(has_generator(value) for value in game.values() if isinstance(value, dict))


def seeded(game: Parameters, seed: int) -> Parameters:
    """The game with `seed` for each generator of its own that the user has not seeded."""
    given = {key: seeded(value, seed) if isinstance(value, dict) else value for key, value in game.items()}
    return dict.fromkeys(_seed_names(game), seed) | given


def is_simultaneous(game: Any) -> bool:
    """Whether the players of a loaded game ever move at once."""
    return bool(game.get_type().dynamics == _pyspiel().GameType.Dynamics.SIMULTANEOUS)


def require_playable(game: Parameters) -> None:
    """Refuse a game that OpenSpiel cannot load, or that cannot be a task."""
    name, parameters = _split(game)
    if failure := _trial_failure(pickle.dumps((name, parameters))):
        raise ArgumentError(
            f"OpenSpiel cannot play {name!r} with the parameters {parameters}: {failure}\n"
            f"Its parameters and their defaults are {_type_of(name).parameter_specification}."
        )
    kind = load(game).get_type()
    obstacle = _obstacle(kind)
    if kind.chance_mode == _pyspiel().GameType.ChanceMode.SAMPLED_STOCHASTIC and not has_generator(game):
        obstacle = obstacle or "it draws its own chance and takes no seed, so its episodes could not be repeated"
    if obstacle:
        raise ArgumentError(f"OpenSpiel's {name!r} cannot be a task: {obstacle}. `marlenv list` shows the others.")


def _read(text: str) -> tuple[str, dict[str, str]]:
    """The name and the parameters' texts in `name(key=value,...)`. OpenSpiel's own reader prints what it refuses."""
    name, bracket, rest = text.partition("(")
    if bracket and (not rest.endswith(")") or text.count("(") != text.count(")")):
        raise ArgumentError(f"The brackets of {text!r} do not match. Write it as 'leduc_poker(players=3)'.")
    items: list[str] = []
    for piece in rest[:-1].split(","):
        if items and items[-1].count("(") > items[-1].count(")"):  # The comma is an inner game's.
            items[-1] += f",{piece}"
        elif piece.strip():
            items.append(piece)
    pairs = (item.partition("=") for item in items)
    return name.strip(), {key.strip(): value.strip() for key, _, value in pairs}


def _literal(text: str) -> Any:
    """The number or truth value that `text` spells, or else `text`."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _seed_names(game: Parameters) -> list[str]:
    """The parameters that seed chance. The seed of a game without chance is part of its rules."""
    kind = _type_of(game["name"])
    has_chance = kind.chance_mode != _pyspiel().GameType.ChanceMode.DETERMINISTIC
    return [key for key in _SEEDS if has_chance and key in kind.parameter_specification]


def _obstacle(kind: Any) -> str | None:
    if kind.dynamics == _pyspiel().GameType.Dynamics.MEAN_FIELD:
        return "it is a mean-field game, which needs a distribution of players in place of their moves"
    if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
        return "it has no tensor for its information state or its observation"
    return None


@functools.cache
def _trial_failure(pickled: bytes) -> str | None:
    """What went wrong with the game in a process of its own."""
    command = [sys.executable, "-P", trial.__file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        ran = subprocess.run(command, input=pickled, capture_output=True, env=environment, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"its first moves took more than {_TRIAL_SECONDS} seconds."
    if not ran.returncode:
        return None
    return (ran.stdout or ran.stderr).decode(errors="replace").strip()[-1000:] or "it crashes."


def _split(game: Parameters) -> tuple[str, dict[str, Any]]:
    return game["name"], {key: value for key, value in game.items() if key != "name"}


def _as_kind_of(default: Any, value: Any, subject: str) -> Any:
    """A value as the exact type that OpenSpiel asks for."""
    kind = type(default)
    if isinstance(value, np.generic):
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind is dict and isinstance(value, str | _pyspiel().Game):
        return parse(str(value).removeprefix(PREFIX), {})
    if kind is dict and isinstance(value, Mapping) and isinstance(value.get("name"), str):
        return parse(*_split(dict(value)))
    if kind is int and is_number and value % 1 == 0:
        if not -(2**31) <= value < 2**31:
            raise ArgumentError(f"{subject} must fit in 32 bits, and {value} does not.")
        return int(value)
    if (
        (kind is bool and isinstance(value, int) and value in (0, 1))
        or (kind is float and is_number)
        or (kind is str and (is_number or isinstance(value, str | os.PathLike)))
    ):
        return kind(value)
    raise ArgumentTypeError(f"{subject} must be {_KINDS[kind]}, not {value!r}.")


@functools.cache
def _type_of(name: str) -> Any:
    pyspiel = _pyspiel()
    if name.startswith("python_"):
        importlib.import_module("open_spiel.python.games")  # It registers them.
    for kind in pyspiel.registered_games():
        if kind.short_name == name:
            return kind
    suggestion = _suggestion(name, names(), PREFIX)
    raise ArgumentError(f"No task {PREFIX + name!r}.{suggestion} `marlenv list` shows OpenSpiel's games.")


def _suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    close = [one for one in known if word and word.lower() in one.lower()][:3] or difflib.get_close_matches(word, known)
    return f" Did you mean {' or '.join(repr(prefix + one) for one in close)}?" if close else ""


def _pyspiel() -> Any:
    try:
        import pyspiel
    except ImportError as error:
        raise MissingPackageError.of(f"An {PREFIX} task", error, PACKAGE) from error
    return pyspiel
