"""`EnvBase`: what one env and a batch of envs have in common, and the check of an env against its specs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentError, ArgumentTypeError, EnvDataError, require_count, require_flag
from marlenv.collect.driver import Driver
from marlenv.collect.env import dicts
from marlenv.collect.env.pickling import pickled_as, with_settings
from marlenv.collect.env.record import Record
from marlenv.collect.env.replay import replay
from marlenv.collect.play import memory
from marlenv.collect.play.actor import PolicyLike, make_actor
from marlenv.collect.play.runner import Runner
from marlenv.collect.saving.snapshot import Snapshot, entries_for, take_snapshot
from marlenv.data.chance.seeds import SeedLike
from marlenv.data.leaves import Array, Key, Leaves, Role
from marlenv.data.selection import Selection, same_ids
from marlenv.data.specs import CompositeSpec, Spec
from marlenv.data.tensors import Tensors, flatten, nest, require_tensordict
from marlenv.data.transfer import CPU, move, upload_all
from marlenv.envs.pettingzoo.infos import OtherInfo

Ids = int | Sequence[int] | torch.Tensor | None


class EnvBase:
    """The base of `PettingZooEnv` and `VectorEnv`. It is for type checks, not for subclassing."""

    def __init__(self, driver: Driver, seed: SeedLike, remake: Callable[..., "EnvBase"]) -> None:
        self._driver, self._remake, self._seed = driver, remake, seed
        self._settings = driver.pool.settings  # They outlast `close`, for pickling.
        driver.pool.seed(seed, driver.everyone.ids, first=True)

    @property
    def batch_size(self) -> torch.Size:
        """`[]` for one env, `[num_envs]` for many."""
        return torch.Size(self._driver.everyone.batch_size)

    @property
    def device(self) -> torch.device:
        """Where the env puts its tensors."""
        return self._driver.device

    @property
    def parallel(self) -> bool:
        """Whether a step is a joint step (Parallel), not one move (AEC)."""
        return self._driver.layout.env_spec.parallel

    @property
    def group_map(self) -> dict[str, list[Any]]:
        """The agents of each group, in the order of its agent dimension."""
        return {group: list(members) for group, members in self._driver.layout.groups.items()}

    @cached_property
    def observation_spec(self) -> CompositeSpec:
        """Every key of an input except the done flags."""
        inputs = self._driver.layout.inputs
        return _spec_of(self._driver, {key: leaf for key, leaf in inputs.items() if leaf.role != Role.ENDING})

    @cached_property
    def action_spec(self) -> CompositeSpec:
        """The actions of every group."""
        return _spec_of(self._driver, self._driver.layout.actions)

    @cached_property
    def reward_spec(self) -> CompositeSpec:
        """The rewards of every group."""
        return _spec_of(self._driver, self._driver.layout.rewards)

    @cached_property
    def done_spec(self) -> CompositeSpec:
        """`done`, `terminated` and `truncated`, at the root and in every group."""
        return _spec_of(self._driver, self._driver.layout.with_role(Role.ENDING))

    def fake_tensordict(self) -> TensorDict:
        """One step of a rollout, all zeros."""
        layout = self._driver.layout
        step = _spec_of(self._driver, layout.inputs | layout.actions).zero()
        return step.set("next", _spec_of(self._driver, layout.inputs | layout.rewards).zero())

    def set_seed(self, seed: SeedLike) -> None:
        """Seed `rand_action` now, and the env at its next reset, automatic or not."""
        with self._driver.pool.claim():
            self._driver.pool.seed(seed, self._driver.everyone.ids)
            self._seed = seed

    def set_options(self, options: Any, ids: Ids = None) -> None:
        """Give options to every later reset that has none of its own, automatic ones too.

        Args:
            options: What PettingZoo's `reset` gets as `options`, or a list with one for each env. None clears them.
            ids: The envs of a `VectorEnv` that they are for. By default all.
        """
        with self._driver.pool.claim():
            self._driver.pool.set_options(self._choose(ids).ids, options)

    def reset(self, *, ids: Ids = None, seed: SeedLike = None, options: dict[str, Any] | None = None) -> TensorDict:
        """Start a new episode and return its first input.

        Args:
            ids: The envs of a `VectorEnv` to reset. Only their rows are returned, in this order.
            seed: Goes to PettingZoo, and seeds `rand_action`.
            options: Goes to PettingZoo, for this reset alone. See `set_options`.
        """
        driver = self._driver
        with driver.pool.claim():
            selection = self._select(ids)
            driver.pool.seed(seed, selection.ids)
            driver.pool.reset(selection.ids, options)
            return driver.nest(driver.inputs(selection), selection.batch_size)

    def rand_action(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write random legal actions into `tensordict`, and return it."""
        driver = self._driver
        with driver.pool.claim():
            selection = self._selection_of(tensordict, None)
            masks = {key: mask for key in driver.mask_keys if (mask := tensordict.get(key, None)) is not None}
            for key, action in driver.to_tensors(driver.random_actions(selection, masks)).items():
                tensordict.set(key, action)
            return tensordict

    def step(self, tensordict: TensorDictBase, ids: Ids = None) -> TensorDictBase:
        """Take the actions in `tensordict`, write the outcome to its `"next"`, and return it.

        Args:
            tensordict: An input with actions.
            ids: The envs of a `VectorEnv` that its rows are for. By default its `"env_id"`.
        """
        driver = self._driver
        with driver.pool.claim():
            selection, state, restarted = self._step(tensordict, ids, autoreset=False)
            outcome = driver.to_tensors(driver.outcomes(selection, restarted))
            tensordict.set("next", driver.nest(outcome | state, selection.batch_size))
        return tensordict

    def step_and_maybe_reset(self, tensordict: TensorDictBase, ids: Ids = None) -> tuple[TensorDictBase, TensorDict]:
        """`step`, and reset each env whose episode ended.

        Returns:
            `tensordict`, whose `"next"` holds the true last observation, and the input to go on from.
        """
        with self._driver.pool.claim():
            outcome, following = self._results(*self._step(tensordict, ids, autoreset=True))
            return tensordict.set("next", outcome), following

    def rollout(
        self,
        max_steps: int,
        policy: PolicyLike = None,
        *,
        break_when_any_done: bool = True,
        tensordict: TensorDictBase | None = None,
    ) -> TensorDict:
        """Play, and return the steps along a last batch dimension named `"time"`.

        Args:
            max_steps: The most steps to take.
            policy: A function from TensorDict to TensorDict, `{group: policy}` or a `League`.
                Groups without one play at random. Whatever else it writes is recorded.
            break_when_any_done: Stop when an episode ends. If False, reset and go on.
            tensordict: The latest input, to go on from there without a reset.
        """
        driver, steps = self._driver, require_count("max_steps", max_steps)
        until_done = require_flag("break_when_any_done", break_when_any_done)
        with driver.pool.claim():
            runner, everyone = Runner(driver, make_actor(driver, policy)), self._select(None)
            if not until_done:
                runner.require_room(steps)
            if tensordict is None:
                runner.start()
            elif same_ids(self._selection_of(tensordict, None).ids, everyone.ids):
                runner.start_from(flatten(tensordict, strict=False))
                if not until_done:
                    runner.restart_finished()
            else:
                raise ArgumentError("To go on from tensordict=, it needs a row for every env, in order.")
            return runner.run(steps, until_done=until_done)

    def replay(self, steps: TensorDictBase, *, options: dict[str, Any] | None = None) -> Iterator[TensorDict]:
        """Play a recorded episode again, and yield its first input and then each outcome.

        It resets with the episode's seed, plays its actions, and raises where the env differs from the record. A
        `VectorEnv` plays it in env 0. The seeds of later episodes and the random actions stay as they were.

        Args:
            steps: One episode's steps from its first, with or without the padding of `WholeEpisodes`. They may come
                from another env of this task, or from its twin.
            options: The reset options that the episode had. By default those of `set_options`.
        """
        return replay(self._driver, Record(steps, self._driver.layout), options)

    def snapshot(self, ids: Ids = None) -> Snapshot:
        """Save the games in progress.

        Args:
            ids: The envs of a `VectorEnv` to save, in this order. An id may be repeated. By default all.
        """
        with self._driver.pool.claim():
            return take_snapshot(self._driver, self._select(ids, distinct=False).ids)

    def restore(
        self, snapshot: Snapshot, ids: Ids = None, seed: SeedLike = None, *, trusted: bool = False
    ) -> TensorDict:
        """Put envs into saved games, and return the inputs to go on from.

        Args:
            snapshot: One game for each env, or one for all. It must come from an env with the same name, task
                arguments and layout options.
            ids: The envs of a `VectorEnv` to restore. Only their rows are returned, in this order.
            seed: Gives each game of a batched env the generator that `reset(seed=)` would give its env, so that
                branches meet different chance. It does not seed `rand_action`. A PettingZoo env refuses it.
            trusted: Load reset options and `set_attr` values of any kind from a file, which can run its code. Plain
                data, NumPy arrays and tensors need no trust, and nor does a snapshot that this process made.
        """
        driver = self._driver
        with driver.pool.claim():
            selection = self._select(ids)
            entries = entries_for(driver, snapshot, len(selection.ids), require_flag("trusted", trusted))
            driver.pool.restore(selection.ids, entries, seed)
            return driver.nest(driver.inputs(selection), selection.batch_size)

    def set_actions(
        self, tensordict: TensorDictBase, actions: Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
    ) -> TensorDictBase:
        """Write PettingZoo-style actions into `tensordict`, and return it.

        Args:
            tensordict: An input.
            actions: `{agent: action}` for the agents that act, with values from their own action
                spaces. For a `VectorEnv`, a list with one such dict for each row.
        """
        selection = self._selection_of(tensordict, None)
        for key, action in dicts.action_tensors(self._driver, selection.ids, actions).items():
            tensordict.set(key, action if selection.batch_size else action[0])
        return tensordict

    def by_agent(self, tensordict: TensorDictBase, name: str | tuple[str, ...]) -> Any:
        """One key of every group as `{agent: value}`, or a list of such dicts for a batch.

        Observations and actions come back as values of the agent's own space, without padding.
        Actions are given only for the agents whose `mask` is True.
        Infos come back as the env gave them, and only those that it gave.

        Args:
            tensordict: An input, or the `"next"` of a step.
            name: A key inside the groups, such as `"observation"`, `"action"`, `"reward"` or `"done"`, or a nested
                one, such as `("info", "score")`.
        """
        require_tensordict(tensordict, "The first argument of by_agent")
        return dicts.decode(self._driver.layout, tensordict, name)

    def other_infos(self) -> list[OtherInfo]:
        """The infos of the latest `reset`, step, `rollout` or batch that have no place in the tensors.

        Returns:
            Named tuples `(env_id, step, agent, key, value)`, ordered by env and time. `step` counts within that call,
            and the infos of a reset have the step that follows it. `agent` is None at the root. `key` is a tuple for a
            nested info, and None for an info that is no dict. `value` is a copy.
        """
        pool = self._driver.pool
        with pool.lock.claim():  # This does not wait for a batch that the workers are playing.
            return sorted(pool.other_infos, key=lambda info: info.env_id)

    def close(self) -> None:
        """Close the env. Closing again does nothing."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(self._remake, seed=self._seed)
        return pickled_as(partial(with_settings, make, self._settings.of_envs(self._driver.everyone.ids)))

    def __repr__(self) -> str:
        return _summary(type(self).__name__, self._driver)

    def _choose(self, ids: Ids, *, distinct: bool = True) -> Selection:
        """The envs that `ids` names."""
        if ids is not None:
            raise ArgumentTypeError("ids= is for a VectorEnv. This is a single env.")
        return self._driver.everyone

    def _select(self, ids: Ids, *, distinct: bool = True) -> Selection:
        """The envs that `ids` names, none of which may be in flight."""
        selection = self._choose(ids, distinct=distinct)
        self._driver.pool.require_idle(selection.ids)
        return selection

    def _selection_of(self, tensordict: TensorDictBase, ids: Ids) -> Selection:
        """The envs that the rows of an input are for."""
        require_tensordict(tensordict, "The input")
        if tensordict.batch_size:
            raise ArgumentError(f"One env takes an input of batch size [], not {list(tensordict.batch_size)}.")
        return self._select(ids)

    def _load(self, tensordict: TensorDictBase, ids: Ids) -> tuple[Selection, Tensors]:
        """Put an input's actions in the buffers. Returns its envs and their next recurrent state."""
        driver = self._driver
        on_cpu = tensordict if driver.device == CPU else self._ids_and_actions(tensordict)
        selection = self._selection_of(on_cpu, ids)
        driver.pool.require_ready(selection.ids)
        driver.load_actions({key: on_cpu.get(key, None) for key in driver.layout.actions}, selection)
        nodes = (tensordict, *(tensordict.get(group, None) for group in driver.group_sizes))
        if not driver.state_keys and not any(node is not None and "next" in node.keys() for node in nodes):
            return selection, {}
        given = flatten(tensordict, strict=False)
        state = memory.advance(driver, given, given, driver.read(driver.acting_keys, selection))
        return selection, {key: value.clone() for key, value in move(state, driver.device).items()}

    def _ids_and_actions(self, tensordict: TensorDictBase) -> TensorDict:
        """What the envs need of an input, brought to the CPU in one copy."""
        require_tensordict(tensordict, "The input")
        given = {key: tensordict.get(key, None) for key in (("env_id",), *self._driver.layout.actions)}
        tensors = {key: value.detach() for key, value in given.items() if isinstance(value, torch.Tensor)}
        return nest(move(tensors, CPU), tensordict.batch_size, {}, CPU)

    def _step(self, tensordict: TensorDictBase, ids: Ids, *, autoreset: bool) -> tuple[Selection, Tensors, Array]:
        selection, state = self._load(tensordict, ids)
        if tensordict.is_locked:
            raise ArgumentError("The input is locked, so the outcome cannot be written to it. Pass td.copy().")
        return selection, state, self._driver.pool.step(selection.ids, autoreset)

    def _results(self, selection: Selection, state: Tensors, restarted: Array) -> tuple[TensorDict, TensorDict]:
        """What a step led to, and the input to go on from."""
        driver, size = self._driver, selection.batch_size
        frames = [driver.outcomes(selection, restarted), driver.copy(driver.layout.inputs, selection)]
        outcome, inputs = upload_all(frames, driver.device)
        inputs |= memory.forget(state, inputs[("is_init",)])
        return driver.nest(outcome | state, size), driver.nest(inputs, size)


def driver_of(env: object) -> Driver:
    """The insides of an env, for the rest of the package."""
    if not isinstance(env, EnvBase):
        raise ArgumentTypeError(f"env must be a marlenv PettingZooEnv or VectorEnv, not {type(env).__name__}.")
    return env._driver


def check_env_specs(env: EnvBase, steps: int = 10) -> None:
    """Reset `env`, take random steps, and raise at the first leaf that disagrees with its spec.

    Args:
        env: A `PettingZooEnv` or a `VectorEnv`.
        steps: The number of steps. Finished episodes are reset.
    """
    layout = driver_of(env).layout
    data = env.rollout(steps, break_when_any_done=False)
    inputs = [env.observation_spec, env.done_spec]
    expected: list[tuple[Key, CompositeSpec]] = [((), spec) for spec in (*inputs, env.action_spec)]
    expected += [(("next",), spec) for spec in (*inputs, env.reward_spec)]
    specs = {
        (*prefix, *((key,) if isinstance(key, str) else key)): spec
        for prefix, composite in expected
        for key, spec in composite.items(include_nested=True, leaves_only=True)
    }
    for step, taken in enumerate(data.unbind(-1)):
        leaves = flatten(taken)
        if odd := leaves.keys() ^ specs.keys():
            raise EnvDataError(f"The keys {sorted(odd)} are in only one of the env's data and its specs.")
        for key, value in leaves.items():
            if layout.leaves[key[1:] if key[0] == "next" else key].role is Role.INFO:
                value = value.nan_to_num()  # An info may be NaN.
            if value.shape != specs[key].shape or not specs[key].is_in(value):
                numbers = value.cpu().double()
                raise EnvDataError(
                    f"At step {step}, {key} is {value.dtype} {list(value.shape)} with values from "
                    f"{numbers.min():g} to {numbers.max():g}, but its spec is {specs[key]}. "
                    "Make the env's space cover what it returns; `marlenv check` tells more."
                )


def _spec_of(driver: Driver, leaves: Leaves) -> CompositeSpec:
    """The spec of some of an env's leaves."""
    batch_size = driver.everyone.batch_size
    specs = {key: Spec(leaf, batch_size, driver.device) for key, leaf in leaves.items()}
    return CompositeSpec(specs, batch_size, driver.group_sizes, driver.device)


def _summary(class_name: str, driver: Driver) -> str:
    """An env's task, and the agents and keys of each group."""
    layout = driver.layout
    api = "Parallel" if layout.env_spec.parallel else "AEC"
    envs = f", {driver.num_envs} envs" if driver.everyone.batch_size else ""
    lines = [f"{class_name}({driver.tasks[0].name}, {api}{envs}, {driver.device})"]
    spec = _spec_of(driver, layout.inputs | layout.actions | layout.rewards)
    for group, members in layout.groups.items():
        shown = members if len(members) <= 4 else [*members[:2], "...", members[-1]]
        lines.append(f"  {group}: {', '.join(map(str, shown))}")
        lines += [f"    {line}" for line in repr(spec[group]).splitlines()]
    root = _spec_of(driver, {key: leaf for key, leaf in layout.inputs.items() if leaf.group is None})
    return "\n".join(lines + [f"  {line}" for line in repr(root).splitlines()])
