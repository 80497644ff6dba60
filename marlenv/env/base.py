"""`EnvBase`: what one env and a batch of envs have in common."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase

from marlenv._errors import ArgumentError, ArgumentTypeError, require_count
from marlenv.env import dicts, recurrent
from marlenv.env.engine import Engine, Selection
from marlenv.env.pickling import pickled_as
from marlenv.env.policy import PolicyLike
from marlenv.env.runner import Runner
from marlenv.env.specs import CompositeSpec, Spec
from marlenv.env.tensors import Tensors, flatten, require_tensordict
from marlenv.layout.layout import FLAGS
from marlenv.layout.leaves import Leaves
from marlenv.layout.seeds import SeedLike

Ids = int | Sequence[int] | torch.Tensor | None


class EnvBase:
    """The base of `PettingZooEnv` and `VectorEnv`. It is for type checks, not for subclassing."""

    def __init__(self, engine: Engine, name: str, seed: SeedLike, remake: Callable[..., "EnvBase"]) -> None:
        self._engine, self._name, self._remake = engine, name, remake
        self.set_seed(seed)

    @property
    def batch_size(self) -> torch.Size:
        """`[]` for one env, `[num_envs]` for many."""
        return torch.Size(self._engine.everyone.batch_size)

    @property
    def device(self) -> torch.device:
        """Where the env puts its tensors."""
        return self._engine.device

    @property
    def parallel(self) -> bool:
        """Whether a step is a joint step (Parallel), not one move (AEC)."""
        return self._engine.layout.roster.parallel

    @property
    def group_map(self) -> dict[str, list[Any]]:
        """The agents of each group, in the order of its agent dimension."""
        return {group: list(members) for group, members in self._engine.layout.groups.items()}

    @cached_property
    def observation_spec(self) -> CompositeSpec:
        """Every key of an input except the done flags."""
        flags = self._flag_leaves()
        return self._spec({key: leaf for key, leaf in self._engine.layout.inputs.items() if key not in flags})

    @cached_property
    def action_spec(self) -> CompositeSpec:
        """The actions of every group."""
        return self._spec(self._engine.layout.actions)

    @cached_property
    def reward_spec(self) -> CompositeSpec:
        """The rewards of every group."""
        return self._spec(self._engine.layout.rewards)

    @cached_property
    def done_spec(self) -> CompositeSpec:
        """`done`, `terminated` and `truncated`, at the root and in every group."""
        return self._spec(self._flag_leaves())

    def fake_tensordict(self) -> TensorDict:
        """One row of a rollout, all zeros."""
        layout = self._engine.layout
        row = self._spec(layout.inputs | layout.actions).zero()
        return row.set("next", self._spec(layout.inputs | layout.rewards).zero())

    def set_seed(self, seed: SeedLike) -> None:
        """Seed `rand_action` now, and the env at its next `reset`."""
        self._engine.seed(seed, self._engine.everyone.ids)
        self._seed = seed

    def reset(self, *, ids: Ids = None, seed: SeedLike = None, options: dict[str, Any] | None = None) -> TensorDict:
        """Start a new episode and return its first input.

        Args:
            ids: The envs of a `VectorEnv` to reset. Only their rows are returned, in this order.
            seed: Goes to PettingZoo, and seeds `rand_action`.
            options: Goes to PettingZoo.
        """
        engine, selection = self._engine, self._select(ids)
        engine.seed(seed, selection.ids)
        engine.reset(selection.ids, options)
        return engine.nest(engine.inputs(selection), selection.batch_size)

    def rand_action(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write random legal actions into `tensordict`, and return it."""
        engine, selection = self._engine, self._selection_of(tensordict, None)
        masks = {key: mask for key in engine.mask_keys if (mask := tensordict.get(key, None)) is not None}
        for key, action in engine.to_tensors(engine.random_actions(selection, masks)).items():
            tensordict.set(key, action)
        return tensordict

    def step(self, tensordict: TensorDictBase, ids: Ids = None) -> TensorDictBase:
        """Take the actions in `tensordict`, write the outcome to its `"next"`, and return it.

        Args:
            tensordict: An input with actions.
            ids: The envs of a `VectorEnv` that its rows are for. By default its `"env_id"`.
        """
        self._step(tensordict, ids, autoreset=False)
        return tensordict

    def step_and_maybe_reset(self, tensordict: TensorDictBase, ids: Ids = None) -> tuple[TensorDictBase, TensorDict]:
        """`step`, and reset each env whose episode ended.

        Returns:
            `tensordict`, whose `"next"` holds the true last observation, and the input to go on from.
        """
        selection, state, restarted = self._step(tensordict, ids, autoreset=True)
        return tensordict, self._following(selection, state, restarted)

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
            policy: A function from TensorDict to TensorDict, or `{group: policy}`. Groups without
                one play at random. Whatever else it writes is recorded.
            break_when_any_done: Stop when an episode ends. If False, reset and go on.
            tensordict: The latest input, to go on from there without a reset.
        """
        engine, steps = self._engine, require_count("max_steps", max_steps)
        runner = Runner(engine, policy)
        if not break_when_any_done:
            runner.require_room(steps)
        everyone = self._select(None)
        if tensordict is None:
            engine.reset(everyone.ids)
        else:
            if self._selection_of(tensordict, None).ids != everyone.ids:
                raise ArgumentError("To go on from tensordict=, it needs a row for every env, in order.")
            known = engine.layout.leaves
            runner.state = {k: v for k, v in flatten(tensordict).items() if k not in known and k[0] != "next"}
            if not break_when_any_done:
                runner.restart_finished()
        return runner.run(steps, until_done=break_when_any_done)

    def set_actions(
        self, tensordict: TensorDictBase, actions: Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
    ) -> TensorDictBase:
        """Write PettingZoo-style actions into `tensordict`, and return it.

        Args:
            tensordict: An input.
            actions: `{agent: action}` for the agents that act, with values from their own action
                spaces. For a `VectorEnv`, a list with one such dict for each row.
        """
        engine, selection = self._engine, self._selection_of(tensordict, None)
        rows = [actions] if isinstance(actions, Mapping) else list(actions)
        if len(rows) != len(selection.ids) or not all(isinstance(row, Mapping) for row in rows):
            raise ArgumentError(f"There must be one {{agent: action}} dict for each of the {len(selection.ids)} envs.")
        acting = {group: engine.buffers.views[group, "mask"][selection.ids] for group in engine.group_sizes}
        for key, action in engine.to_tensors(dicts.encode_actions(engine.layout, rows, acting)).items():
            tensordict.set(key, action if selection.batch_size else action[0])
        return tensordict

    def by_agent(self, tensordict: TensorDictBase, name: str) -> Any:
        """One key of every group as `{agent: value}`, or a list of such dicts for a batch.

        Observations and actions come back as values of the agent's own space, without padding.
        Actions are given only for the agents whose `mask` is True.

        Args:
            tensordict: An input, or the `"next"` of a step.
            name: A key inside the groups, such as `"observation"`, `"action"`, `"reward"` or `"done"`.
        """
        require_tensordict(tensordict, "The first argument of by_agent")
        return dicts.decode(self._engine.layout, tensordict, name)

    def close(self) -> None:
        """Close the env. Closing again does nothing."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(partial(self._remake, seed=self._seed))

    def __repr__(self) -> str:
        layout = self._engine.layout
        envs = f", {self.batch_size[0]} envs" if self.batch_size else ""
        lines = [f"{type(self).__name__}({self._name}, {'Parallel' if self.parallel else 'AEC'}{envs}, {self.device})"]
        spec = self._spec(layout.inputs | layout.actions | layout.rewards)
        for group, members in layout.groups.items():
            shown = members if len(members) <= 4 else [*members[:2], "...", members[-1]]
            lines.append(f"  {group}: {', '.join(map(str, shown))}")
            lines += [f"    {line}" for line in repr(spec[group]).splitlines()]
        root = self._spec({key: leaf for key, leaf in layout.inputs.items() if key[0] not in layout.groups})
        return "\n".join(lines + [f"  {line}" for line in repr(root).splitlines()])

    def _select(self, ids: Ids) -> Selection:
        """The envs that `ids` names."""
        if ids is not None:
            raise ArgumentTypeError("ids= is for a VectorEnv. This is a single env.")
        return self._engine.everyone

    def _selection_of(self, tensordict: TensorDictBase, ids: Ids) -> Selection:
        """The envs that the rows of an input are for."""
        require_tensordict(tensordict, "The input")
        if tensordict.batch_size:
            raise ArgumentError(f"One env takes an input of batch size [], not {list(tensordict.batch_size)}.")
        return self._select(ids)

    def _load(self, tensordict: TensorDictBase, ids: Ids) -> tuple[Selection, Tensors]:
        """Put an input's actions in the rows. Returns its envs and their next recurrent state."""
        engine, selection = self._engine, self._selection_of(tensordict, ids)
        engine.require_ready(selection.ids)
        engine.load_actions({key: tensordict.get(key, None) for key in engine.layout.actions}, selection)
        if tensordict.get("next", None) is None:
            return selection, {}
        given = flatten(tensordict)
        return selection, recurrent.advance(engine, selection, given, given)

    def _step(self, tensordict: TensorDictBase, ids: Ids, *, autoreset: bool) -> tuple[Selection, Tensors, list[int]]:
        engine = self._engine
        selection, state = self._load(tensordict, ids)
        if tensordict.is_locked:
            raise ArgumentError("The input is locked, so the outcome cannot be written to it. Pass td.copy().")
        restarted = engine.step(selection.ids, autoreset)
        tensordict.set("next", engine.nest(engine.outcomes(selection, restarted) | state, selection.batch_size))
        return selection, state, restarted

    def _following(self, selection: Selection, state: Tensors, restarted: list[int]) -> TensorDict:
        tensors = self._engine.inputs(selection) | recurrent.forget(state, selection, restarted)
        return self._engine.nest(tensors, selection.batch_size)

    def _flag_leaves(self) -> Leaves:
        layout = self._engine.layout
        keys = [(*node, flag) for node in [(), *((group,) for group in layout.groups)] for flag in FLAGS]
        return {key: layout.leaves[key] for key in keys}

    def _spec(self, leaves: Leaves) -> CompositeSpec:
        specs = {key: Spec(leaf, self.batch_size, self.device) for key, leaf in leaves.items()}
        return CompositeSpec(specs, self.batch_size, self._engine.group_sizes, self.device)


def usable_device(device: torch.device | str | int) -> torch.device:
    """`device` with its index filled in, if tensors can be put there."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ArgumentError(f"device={device!r} cannot be used here ({error}). Pass device='cpu'.") from error
