"""Finding the twin that a name such as `"fast/tictactoe_v3"` asks for."""

import difflib
import importlib
import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from marlenv._errors import ArgumentError, ArgumentTypeError, MarlEnvError, MissingPackageError
from marlenv.envs.tasks import catalog
from marlenv.envs.tasks.mends import receiver_of

PREFIX = "fast/"

TWINS = {
    "chess_v6": "marlenv.fast.chess.game",
    "connect_four_v3": "marlenv.fast.connect_four",
    "go_v6": "marlenv.fast.go.game",
    "hanabi_v5": "marlenv.fast.hanabi.game",
    "leduc_holdem_v4": "marlenv.fast.poker.leduc",
    "pistonball_v6": "marlenv.fast.pistonball",
    "rps_v2": "marlenv.fast.rps",
    "simple_adversary_v3": "marlenv.fast.mpe.simple_adversary",
    "simple_crypto_v3": "marlenv.fast.mpe.simple_crypto",
    "simple_push_v3": "marlenv.fast.mpe.simple_push",
    "simple_reference_v3": "marlenv.fast.mpe.simple_reference",
    "simple_speaker_listener_v4": "marlenv.fast.mpe.simple_speaker_listener",
    "simple_spread_v4": "marlenv.fast.mpe.simple_spread",
    "simple_tag_v4": "marlenv.fast.mpe.simple_tag",
    "simple_v3": "marlenv.fast.mpe.simple",
    "simple_world_comm_v3": "marlenv.fast.mpe.simple_world_comm",
    "texas_holdem_no_limit_v6": "marlenv.fast.poker.no_limit",
    "texas_holdem_v4": "marlenv.fast.poker.limit",
    "tictactoe_v3": "marlenv.fast.tictactoe",
}
"""The tasks that have a twin, and the module of each twin."""

RULES_FROM = {"chess_v6": ("chess", 2, "a mate on the fiftieth move")}
"""For a task whose rules lie in another package: its name, the major release that the twin follows, and what is new."""


def find_twin(
    task: str, parallel: bool | None, kwargs: Mapping[str, Any]
) -> tuple[str, catalog.Factory, dict[str, Any]]:
    """The plain task's name, the twin's factory and its arguments. What the twin does not reproduce is refused."""
    wanted = catalog.underscored(task.strip().rpartition("/")[2])
    plain = next((name for name in TWINS if wanted in (name, catalog.stem(name))), None)
    if plain is None:
        raise ArgumentError(f"There is no twin {task!r}. {_instead_of(wanted)}")
    try:
        aec, joint = catalog.module_factories(importlib.import_module(TWINS[plain]))
    except MissingPackageError:
        raise
    except ImportError as error:
        raise catalog.find(plain).missing(error) from error

    _require_same_version(wanted, plain)
    _require_same_rules(plain)
    factory = (joint or aec) if parallel is None else joint if parallel else aec
    if factory is None:
        if parallel:
            raise ArgumentError(f"Task {task!r} is turn-based and has no Parallel form. Leave parallel= out.")
        raise ArgumentError(f"Task {task!r} has no AEC form.{_plain_instead(plain)}")
    parameters = inspect.signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return plain, factory, dict(kwargs)
    given = {name: value for name, value in kwargs.items() if name != "render_mode" or value is not None}
    if unknown := [name for name in given if name not in parameters]:
        advice = _plain_instead(plain) if _may_take(plain, unknown) else " Check the spelling."
        raise ArgumentTypeError(
            f"Task {task!r} does not take {', '.join(map(repr, unknown))}. It takes "
            f"{', '.join(parameters) or 'no arguments'}.{advice}"
        )
    return plain, factory, given


def _instead_of(wanted: str) -> str:
    """What to ask for in place of a twin that does not exist."""
    twin_of, stem = {catalog.stem(name): PREFIX + name for name in TWINS}, catalog.stem(wanted)
    if stem not in twin_of and any(stem == catalog.stem(entry.name) for entry in catalog.entries()):
        return f"Use the plain task {wanted!r}."
    close = difflib.get_close_matches(stem, twin_of, n=1)
    return f"Did you mean {twin_of[close[0]]!r}?" if close else "`marlenv list` shows the twins."


def _may_take(plain: str, names: list[str]) -> bool:
    """Whether the plain task has these arguments, or is not installed to be asked."""
    try:
        factory = next(filter(None, catalog.find(plain).factories()))
    except (ImportError, MarlEnvError):
        return True
    return set(names) <= inspect.signature(receiver_of(factory)).parameters.keys()


def _require_same_version(wanted: str, plain: str) -> None:
    """Refuse a name that, without `fast/`, means another version of the task here."""
    try:
        installed = plain if wanted == plain else catalog.find(wanted).name
    except MarlEnvError:  # The name means no plain task, so there is none to differ from.
        return
    if installed != plain:
        raise ArgumentError(
            f"{PREFIX + wanted!r} is the twin of {plain!r}, but {wanted!r} means {installed!r} with the packages "
            f"installed here, so their data may differ. Ask for {PREFIX + plain!r} or for {installed!r}."
        )


def _require_same_rules(plain: str) -> None:
    """Refuse a twin whose plain task takes other rules from a package that is installed here."""
    if plain not in RULES_FROM:
        return
    package, major, difference = RULES_FROM[plain]
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return
    if int(version.partition(".")[0]) < major:
        raise MissingPackageError(
            f"{PREFIX + plain!r} has the rules of {package} {major}, but {package} {version} is installed, so it would "
            f"differ from {plain!r} on {difference}. Use that plain task, or run: pip install '{package}>={major}'"
        )


def _plain_instead(plain: str) -> str:
    """The sentence that ends a twin's refusal of what its plain task can do."""
    return f" For what the twin does not reproduce, use the plain task {plain!r}."
