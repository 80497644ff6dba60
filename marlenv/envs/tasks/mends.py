"""What marlenv knows of particular stock tasks, in one table by class, and the mends for their known faults.

A mend changes one env and never its class, so envs that marlenv was not given stay as they are.
"""

import functools
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marlenv._errors import ArgumentError
from marlenv.data.leaves import Role
from marlenv.envs.other.openspiel.games import PREFIX as OPENSPIEL
from marlenv.envs.pettingzoo.wrappers import layers
from marlenv.migrate import note_mended

if TYPE_CHECKING:
    from marlenv.envs.tasks.recipes import Task

Method = Callable[..., Any]

_STOCK_PACKAGES = ("pettingzoo.", "mpe2.")
_DRAWING = "rgb_array"  # The render mode that opens no window.
_IMAGES, _ENDINGS = {Role.OBSERVATION, Role.STATE}, {Role.ENDING}
_GO_GLOBALS = ("N", "ALL_COORDS", "EMPTY_BOARD", "NEIGHBORS", "DIAGONALS")
_GO_BOARDS: dict[int, dict[str, Any]] = {}  # Those globals for each size.
_SEEDED_BY_PARAMETER = ("deep_sea", "hanabi", "mfg_garnet")  # shimmy hands their seed to OpenSpiel, as a C int.


@dataclass(frozen=True)
class TaskFacts:
    """What is known of a class of env.

    Attributes:
        mend: Puts right the faults of one env. It may be called again on the same env.
        keywords_go_to: What gets the `**kwargs` of the class, and so has their defaults.
        adds_infos: The argument under which steps give info keys that the reset does not.
    """

    mend: Callable[[Any], None] | None = None
    keywords_go_to: str | None = None
    adds_infos: str | None = None


def mend(env: Any) -> Any:
    """Put right the known faults of `env` and of each env within it, in place. Returns `env`."""
    around = list(layers(env))
    for inner in _envs_within(around, set()):
        mode = vars(inner).get("render_mode")
        for known in _facts_of(type(inner)):
            if known.mend is not None:
                known.mend(inner)
        if vars(inner).get("render_mode") != mode and inner is around[-1]:
            for layer in around:  # Converters keep a copy.
                if getattr(layer, "__dict__", {}).get("render_mode", "") is None:
                    layer.render_mode = inner.render_mode
    return env


def has_known_keys(task: "Task") -> bool:
    """Whether `task` makes a stock env, with none of the user's wrappers, whose reset shows all its info keys."""
    if task.name.startswith(OPENSPIEL) and ":" not in task.name:
        return True
    factory: Any = task.factory
    arguments = dict(task.kwargs)
    if isinstance(factory, functools.partial) and task.entry is None:
        if factory.args:
            return False
        arguments = factory.keywords | arguments
        factory = factory.func
    if task.entry is not None:
        is_stock = task.entry.module is not None
    else:
        name = _name_of(_stock_class(factory))
        is_stock = name.startswith("marlenv.fast.") or (name.startswith(_STOCK_PACKAGES) and name.endswith(":raw_env"))
    return is_stock and not any(arguments.get(known.adds_infos or "") for known in KNOWN.values())


def receiver_of(factory: Any) -> Any:
    """The function or class whose signature names a factory's arguments."""
    factory = _stock_class(factory)
    known = KNOWN.get(_name_of(factory))
    if known is None or known.keywords_go_to is None:
        return factory
    try:
        return pkgutil.resolve_name(known.keywords_go_to)
    except AttributeError:  # Another release of the task.
        return factory


def registry_spec(factory: Any) -> Any:
    """The entry of PettingZoo's registry whose `make` is `factory`, or None."""
    spec = getattr(factory, "__self__", None)
    return spec if hasattr(spec, "entry_point") and type(spec).__module__.startswith(_STOCK_PACKAGES) else None


def _stock_class(factory: Any) -> Any:
    """The `raw_env` to which a stock module's `env` or `parallel_env` passes its keywords, or else `factory`."""
    if (spec := registry_spec(factory)) is not None:
        factory = pkgutil.resolve_name(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    if not inspect.isfunction(factory) or not str(factory.__module__).startswith(_STOCK_PACKAGES):
        return factory
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith(_STOCK_PACKAGES)]
    homes = (names for names in modules if any(names.get(one) is factory for one in ("env", "parallel_env")))
    return next((names["raw_env"] for names in homes if "raw_env" in names), factory)


def _name_of(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"


def _facts_of(kind: type) -> list[TaskFacts]:
    return [KNOWN[name] for name in map(_name_of, kind.__mro__) if name in KNOWN]


def _is_playable(thing: Any) -> bool:
    return hasattr(type(thing), "reset") and hasattr(type(thing), "step")


def _envs_within(envs: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """These envs and all that they hold, under any name, alone or in a list or dict of envs."""
    for env in envs:
        if id(env) in seen or not hasattr(env, "__dict__"):
            continue
        seen.add(id(env))
        yield env
        for value in list(vars(env).values()):
            held = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            yield from _envs_within(itertools.takewhile(_is_playable, held), seen)


def _around(changes: Collection[Role] = (), /, **replacements: Method) -> Callable[[Any], None]:
    """The mend that replaces methods. Each replacement gets the env and its own method, then the call's arguments.

    `changes` is what the same game then shows otherwise.
    """

    def replace(env: Any) -> None:
        note_mended(env, changes)
        for name, replacement in replacements.items():
            if getattr(method := getattr(env, name), "func", None) is not replacement:
                setattr(env, name, functools.partial(replacement, env, method))

    return replace


def _seed_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("seed")


def _draw_pistons(env: Any) -> None:
    """Without a render mode nothing is drawn, so every observation is the same."""
    if env.render_mode is None:
        env.render_mode = _DRAWING
        note_mended(env, _IMAGES)


def _draw_pong(env: Any) -> None:
    """As for pistonball. Here an inner game draws, and each seeded reset builds it anew from the keywords."""
    if env.render_mode is None:
        env.render_mode = env.env.render_mode = env._kwargs["render_mode"] = _DRAWING
        note_mended(env, _IMAGES)


def _reset_spawning(env: Any, reset: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The count of steps to the next zombie outlives the episode."""
    if _seed_of(args, kwargs) is not None and hasattr(env, "zombie_spawn_interval"):  # Older releases have none.
        env.zombie_spawn_interval.reset()
    return reset(*args, **kwargs)


def _on_own_board(env: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Go's rules read the board's size from globals, which each new env overwrites."""
    rules = vars(sys.modules["pettingzoo.classic.go.go_base"])
    if rules["N"] == env._N:
        return method(*args, **kwargs)
    others = {name: rules[name] for name in _GO_GLOBALS}
    try:
        if env._N not in _GO_BOARDS:
            env._overwrite_go_global_variables(env._N)
            _GO_BOARDS[env._N] = {name: rules[name] for name in _GO_GLOBALS}
        rules.update(_GO_BOARDS[env._N])
        return method(*args, **kwargs)
    finally:
        rules.update(others)


def _mend_shimmy(env: Any) -> None:
    """Each reset loads the game anew by its bare name and `config`, so parameters that came another way are lost."""
    if getattr(env, "config", {}) is None and not str(env._env).endswith("()"):
        env.config = env._env.get_parameters()
    _around(reset=_reset_within_seeds, _update_termination_truncation=_never_cut)(env)


def _never_cut(env: Any, update_endings: Method, /) -> None:
    """Shimmy counts chance's moves against OpenSpiel's bound on the players' moves, which no game can pass."""
    length, env.game_length = env.game_length, 0
    update_endings()
    env.game_length = length


def _reset_within_seeds(env: Any, reset: Method, /, *args: Any, **kwargs: Any) -> Any:
    seed = _seed_of(args, kwargs)
    if seed is not None and seed >= 2**31 and env.game_name in _SEEDED_BY_PARAMETER:
        raise ArgumentError(
            f"OpenSpiel's {env.game_name} takes only seeds below 2**31, not {seed}. Use a smaller seed."
        )
    return reset(*args, **kwargs)


def _reset_off_the_field(env: Any, reset: Method, /, *args: Any, **kwargs: Any) -> Any:
    """No forager is put where one still stands from the episode before."""
    if _seed_of(args, kwargs) is not None:
        for player in env.players:
            player.position = None
    return reset(*args, **kwargs)


def _step_foragers(env: Any, step: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The time limit is reported as a termination."""
    result = step(*args, **kwargs)
    return _as_truncated(result) if env.current_step >= env._max_episode_steps and env.field.any() else result


def _step_robots(env: Any, step: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The time limit is reported as a termination. Too long without a delivery is a failure, and stays one."""
    result = step(*args, **kwargs)
    is_idle = env.max_inactivity_steps and env._cur_inactive_steps >= env.max_inactivity_steps
    return _as_truncated(result) if env.max_steps and env._cur_steps >= env.max_steps and not is_idle else result


def _as_truncated(result: Any) -> Any:
    observations, rewards, _, _, info = result
    return observations, rewards, False, True, info


_PISTONBALL = "pettingzoo.butterfly.pistonball.pistonball"
_PONG = "pettingzoo.butterfly.cooperative_pong.cooperative_pong"
_ZOMBIES = "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies"
_WALKERS = "pettingzoo.sisl.multiwalker.multiwalker"
_PURSUIT = "pettingzoo.sisl.pursuit.pursuit"

KNOWN = {
    f"{_PISTONBALL}:raw_env": TaskFacts(_draw_pistons),
    f"{_PONG}:raw_env": TaskFacts(_draw_pong, keywords_go_to=f"{_PONG}:CooperativePong"),
    f"{_ZOMBIES}:raw_env": TaskFacts(_around(reset=_reset_spawning)),
    "pettingzoo.classic.go.go:raw_env": TaskFacts(
        _around(reset=_on_own_board, step=_on_own_board, render=_on_own_board)
    ),
    "shimmy.openspiel_compatibility:OpenSpielCompatibilityV0": TaskFacts(_mend_shimmy),
    "lbforaging.foraging.environment:ForagingEnv": TaskFacts(
        _around(_ENDINGS, reset=_reset_off_the_field, step=_step_foragers)
    ),
    "rware.warehouse:Warehouse": TaskFacts(_around(_ENDINGS, step=_step_robots)),
    "mpe2._mpe_utils.simple_env:SimpleEnv": TaskFacts(adds_infos="benchmark_data"),
    f"{_WALKERS}:raw_env": TaskFacts(keywords_go_to=f"{_WALKERS}:_env"),
    f"{_PURSUIT}:raw_env": TaskFacts(keywords_go_to=f"{_PURSUIT}:_env"),
    "marlenv.fast.pistonball:env": TaskFacts(keywords_go_to=f"{_PISTONBALL}:raw_env"),
    "marlenv.fast.pistonball:parallel_env": TaskFacts(keywords_go_to=f"{_PISTONBALL}:raw_env"),
}
"""By `module:name`, so that no family is imported for it. What is known of a class holds for its subclasses."""
