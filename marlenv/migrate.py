"""All that opens stored data: the names in pickles, and what earlier releases stored in other forms.

A pickle names a class or function by its module. Public ones give a public module, and the others give this one, which
looks them up in `_HOMES`. So code can move, as long as that table follows it. A name that was ever stored stays here.

Nothing of marlenv's is imported until a pickle asks for it.
"""

import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each stored name that `marlenv` lacks, with today's module and, after a colon, today's name if that is another.
_HOMES = {
    "ActionSpec": "interop.torchrl._action_spec",
    "Adapter": "interop.torchrl._env:TorchRLEnv",
    "Backlog": "train.whole:StepStore",
    "CompositeSpec": "data.specs",
    "Declaration": "envs.batched.declaration",
    "Estimator": "train.advantages",
    "LeagueMembers": "train.league.members",
    "LeagueState": "train.league.members",
    "Leaf": "data.leaves",
    "Lender": "data.memory",
    "Member": "train.league.members",
    "OtherInfo": "envs.pettingzoo.infos",
    "Register": "train.league.members:LeagueState",
    "Role": "data.leaves",
    "Roll": "train.league.members:LeagueMembers",
    "Rules": "train.league.lineups",
    "Slot": "data.info_keys",
    "Spec": "data.specs",
    "Store": "data.table:TensorTable",
    "TensorTable": "data.table",
    "TorchRLEnv": "interop.torchrl._env",
    "TournamentResult": "train.league.tournaments",
    "Wrapper": "collect.play.copying",
    "_cached": "_pickling",
    "_do_nothing": "envs.tasks.recipes",
    "_make_env": "interop.benchmarl",
    "_original": "collect.play.copying",
    "_remade": "interop.torchrl._env",
    "_unpack": "envs.pettingzoo.infos",
    "to_torchrl": "interop.torchrl._env",
    "unpacked": "collect.play.copying",
    "with_settings": "collect.env.pickling",
}

# The modules that pickles of 0.1, 0.2 and 0.3 name and that are gone, each with what those pickles take from it.
_OLD_MODULES = {
    "batched.declaration": "Declaration",
    "batched.env": "BatchedEnv",
    "collect.evaluation": "evaluate",
    "env.base": "EnvBase",
    "env.checks": "check_env_specs",
    "env.mdp": "step_mdp",
    "env.pickling": "_make with_options",
    "env.single": "PettingZooEnv",
    "env.specs": "CompositeSpec Spec",
    "env.store": "Store",
    "env.table": "TensorTable",
    "env.vector": "VectorEnv",
    "interop.torchrl._adapter": "Adapter _remade to_torchrl",
    "layout.info_keys": "Slot",
    "layout.leaves": "Leaf Role",
    "layout.options": "MarlGroupMapType",
    "league.league": "League",
    "league.lineups": "Rules",
    "league.members": "Member",
    "league.register": "Register Roll",
    "league.tournaments": "TournamentResult tournament",
    "learn.advantages": "Estimator gae",
    "learn.backlog": "Backlog",
    "learn.collector": "Collector",
    "learn.episodes": "EpisodeStats",
    "learn.evaluation": "evaluate",
    "learn.league": "League",
    "learn.lineups": "Rules",
    "learn.members": "Member",
    "learn.sequences": "agent_sequences",
    "learn.tournaments": "TournamentResult tournament",
    "learn.transitions": "AgentTransitions",
    "learn.whole": "WholeEpisodes",
    "sim.leaves": "Leaf",
    "sim.options": "MarlGroupMapType",
    "tasks.recipes": "_do_nothing",
    "tensors.memory": "Lender",
    "tensors.table": "TensorTable",
}

_TOOL_PARTS = ("waiting", "openings", "so_far", "seams", "backlog")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, today = _HOMES[name].partition(":")
    return getattr(importlib.import_module(f"marlenv.{module}"), today or name)


class OldModules:
    """Imports a stand-in for a module that is gone. It comes last in `sys.meta_path`, so it hides no real module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """A spec for an old module, or for a package that held one."""
        package, _, rest = name.partition(".")
        if package == "marlenv" and any(f"{old}.".startswith(f"{rest}.") for old in _OLD_MODULES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        """Let the stand-in look up its names."""
        vars(module)["__getattr__"] = functools.partial(_from_old_module, module.__name__)


def _from_old_module(module: str, name: str) -> Any:
    if name not in _OLD_MODULES.get(module.removeprefix("marlenv."), "").split():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    package = sys.modules["marlenv"]
    return getattr(package if name in package.__all__ else sys.modules[__name__], name)


def load_error(name: str, *args: Any) -> Any:
    """One of marlenv's errors. Their classes keep their own module, which tracebacks show."""
    return getattr(importlib.import_module("marlenv._errors"), name)(*args)


def load_call(call: bytes) -> Any:
    """What a pickled call returns. Envs are stored as the call that makes a fresh one."""
    return pickle.loads(call)()


def _make(call: bytes) -> Any:
    """`load_call` for 0.3 and earlier."""
    return _with_old_defaults(pickle.loads(call))()


def with_options(make: Callable[[], Any], options: list[Any]) -> Any:
    """An env of 0.2 or 0.3, with its standing options."""
    env = _with_old_defaults(make)()
    env.set_options(options)
    return env


def _with_old_defaults(make: Any) -> Any:
    """A call of `VectorEnv` that 0.3 or earlier pickled, with what it meant then spelled out."""
    if not isinstance(make, functools.partial) or getattr(make.func, "__name__", None) != "VectorEnv":
        return make
    in_process = {} if make.keywords.get("num_workers") else {"backend": "process", "actor_options": None}
    return functools.partial(make, **{"reseed": False, "probe_steps": 0} | make.keywords | in_process)


def agent_env_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """An `AgentEnv`'s pickle. Up to 0.3 it names `reseed` only if the user did, and the default was False."""
    return stored | {"_ezpickle_kwargs": {"reseed": False} | stored["_ezpickle_kwargs"]}


def benchmarl_attributes(stored: dict[str, Any], dumps: Callable[[Any], bytes]) -> dict[str, Any]:
    """A BenchMARL task's pickle. Up to 0.3 its call of `VectorEnv` was `_recipe`, and relied on the old defaults."""
    attributes = dict(stored)
    if "_recipe" in attributes:
        attributes["_call"] = dumps(_with_old_defaults(pickle.loads(attributes.pop("_recipe"))))
    return attributes


def tool_attributes(kind: str, stored: dict[str, Any]) -> dict[str, Any]:
    """The pickle of a `BatchTool`: its settings, and its state under `"_fields"`, or None for an empty one.

    Up to 0.3 the parts of the state were attributes. A tool that was marked as midway through a call had dropped them.
    """
    attributes = dict(stored)
    if "_fields" in attributes:
        return attributes
    parts = {name: attributes.pop(f"_{name}") for name in _TOOL_PARTS if f"_{name}" in attributes}
    if kind == "AgentTransitions" and "_estimator" not in attributes:
        _convert_turns_of_0_1(parts)
    if kind == "EpisodeStats" and "_keep" not in attributes:
        _convert_stats_of_0_1(parts["so_far"])
    fields = {"steps" if name == "backlog" else name: part.state_dict() for name, part in parts.items()}
    fields["margin"] = int(attributes.pop("_margin", 0))
    attributes["_fields"] = None if attributes.pop("_is_midway", False) else fields
    defaults = {"AgentTransitions": {"_estimator": None, "_after_death": None}, "EpisodeStats": {"_keep": []}}
    settings: dict[str, Any] = defaults.get(kind, {})  # type: ignore[assignment]
    return settings | {name: value for name, value in attributes.items() if name not in ("_lender", "_check_order")}


def _convert_turns_of_0_1(parts: dict[str, Any]) -> None:
    """0.1 kept the openings by env and agent, if it had had a batch, and rewards without a last dimension."""
    waiting, openings = parts["waiting"], parts["openings"]
    if openings is None:
        parts["openings"] = type(waiting)((0,))
        return
    openings.shape = (openings.shape[0] * openings.shape[1],)
    openings.tensors = {key: tensor.flatten(0, 1) for key, tensor in openings.tensors.items()}
    is_open, reward = waiting.tensors[("open",)], waiting.tensors[("reward",)]
    waiting.tensors = {("carried", "open"): is_open, ("carried", "reward"): reward[..., None]}
    waiting.tensors[("under_way",)] = is_open.any(1)


def _convert_stats_of_0_1(so_far: Any) -> None:
    """0.1 kept the sums alone, and counted every episode."""
    if so_far.tensors:
        length = so_far.tensors[("length",)][:, 0]
        sums = so_far.tensors | {("length",): length, ("is_init",): length.sign()}
        so_far.tensors = {("carried", *key): tensor for key, tensor in sums.items()} | {("under_way",): length > 0}


def without_observations(tensors: dict[tuple[str, ...], Any]) -> dict[tuple[str, ...], Any]:
    """What a tool saved of where each env stopped. Formats 1 and 2 also hold observations, which are of no use."""
    parts = ("carried", "under_way", "has", "expected", "first")
    return {key: tensor for key, tensor in tensors.items() if key[0] in parts}


def league_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """A `League`'s pickle. Its `_state` was `_register` in 0.3, and five attributes of its own before that."""
    attributes = dict(stored)
    if "_register" in attributes:
        attributes["_state"] = attributes.pop("_register")
    elif "_names" in attributes and "_members" in attributes:
        names, members, rules, seed, runs = map(attributes.pop, ("_names", "_members", "_rules", "_seed", "_runs"))
        current = __getattr__("LeagueMembers")(tuple(names), members)
        attributes["_state"] = __getattr__("LeagueState")(rules, current, seed, runs)
    return attributes


def frozen_member_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a frozen opponent. Format 1 has no attributes, and up to 0.3 a copy had the learner's mode."""
    return {"attributes": [{}] * len(stored["modules"]), "has_own_mode": False, **stored}


def outline(value: object) -> str:
    """What the checksum of format 1 covers: the keys, lengths, shapes and dtypes in `value`."""
    if isinstance(value, importlib.import_module("torch").Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{key}:{outline(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + "".join(f"{outline(item)}," for item in value) + "]"
    return str(len(value)) if isinstance(value, bytes) else ""


SavedGames = dict[tuple[str, ...], Any]
"""The arrays of a snapshot by their keys, each with an entry for each game."""


def with_episode_keys(games: SavedGames) -> SavedGames:
    """Saved games of any env and format, with the keys that formats 1 and 2 lack. Those did not keep the seed."""
    steps = games.get(("game", "lives", "steps"))
    if steps is None or ("frame", "episode_step") in games:
        return games
    unknown_seeds = steps.copy()
    unknown_seeds.fill(-1)
    return games | {("frame", "episode_step"): steps.copy(), ("frame", "episode_seed"): unknown_seeds}


def with_latest_observations(games: SavedGames, keys: Iterable[tuple[str, ...]]) -> SavedGames:
    """A batched env's saved games, with the `keys` of its latest observations.

    Games of formats 1 and 2 lack those, and know only what their frame shows.
    """
    frames = {("game", *key): ("frame", *key[1:]) for key in keys}
    shown = {key: games[frame] for key, frame in frames.items() if frame in games}
    return shown | games if shown else games


def last_values(episode: bytes) -> dict[str, Any]:
    """The `set_attr` values at the end of a saved PettingZoo episode. Format 1 has them nowhere else."""
    return {name: value for values in pickle.loads(episode)["settings"].values() for name, value in values.items()}


def note_mended(env: Any, roles: Collection[Any]) -> None:
    """Say that a mend changes the leaves with these roles in `env`'s data."""
    if roles:
        env._changed_by_mend = frozenset(roles)


def changed_by_mends(episode: Mapping[str, Any], layers: Iterable[Any]) -> set[Any]:
    """The roles whose checksums cannot be compared, if `episode` was saved before the env's `layers` were mended."""
    if "mended" in episode:
        return set()
    return {role for layer in layers for role in getattr(layer, "__dict__", {}).get("_changed_by_mend", ())}
