"""Calling the user's policies. Rollouts, leagues and the opponents of an `AgentEnv` all do so through this."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch.nn import Module, ModuleDict

from marlenv._errors import ArgumentError, ArgumentTypeError
from marlenv.collect.play.introspection import modules_in
from marlenv.collect.play.modes import call_hook, is_scoring
from marlenv.collect.play.stateful import StatefulModules
from marlenv.data.leaves import Array, Key
from marlenv.data.tensors import Tensors, flatten, nest, require_tensordict, to_array
from marlenv.data.transfer import CPU, has_float64, move

Policy = Callable[[Any], TensorDictBase]


def parts_of(policy: Any, owner: str = "The argument policy") -> dict[Any, Any]:
    """A policy as `{group or agent: policy}`. The key None stands for all, and the policy None for random play."""
    parts = dict(policy.items()) if isinstance(policy, Mapping | ModuleDict) else {None: policy}
    for part in parts.values():
        if hasattr(part, "_make_actor"):
            raise ArgumentTypeError(
                f"{owner} cannot be or hold a League, which plays a whole env. Pass a league by itself as the policy "
                "of env.rollout, evaluate or a collector. Here, use one of its policies, such as league['learner']."
            )
        if part is not None and not callable(part):
            raise ArgumentTypeError(
                f"{owner} must be a function from TensorDict to TensorDict, {{group: policy}} or None, "
                f"but it has {part!r}."
            )
    return parts


def bind(policy: Any, names: Collection[Any], device: torch.device, owner: str) -> dict[Any, "BoundPolicy | None"]:
    """`parts_of` a policy, which may have these `names`, ready to be called in an env on `device`."""
    parts = parts_of(policy, owner)
    if strangers := [name for name in parts if name is not None and name not in names]:
        raise ArgumentError(f"{owner} has a policy for {strangers}, but there are only {list(names)} to play.")
    return {name: None if part is None else BoundPolicy(part, device) for name, part in parts.items()}


class BoundPolicy:
    """A policy that takes and returns flat tensors.

    Attributes:
        device: Where it takes its inputs and keeps its state: a Module's is that of its weights.
        rows_change_where: Where it plays, if a row is another agent there from call to call.
        stateful: Its modules that keep state outside `"next"`.
    """

    def __init__(self, policy: Policy, env_device: torch.device) -> None:
        self._policy = policy
        weights = itertools.chain(policy.parameters(), policy.buffers()) if isinstance(policy, Module) else ()
        self.device = next((tensor.device for tensor in weights), env_device)
        self._narrows = self.device != env_device and not has_float64(env_device)  # It must get what the specs say.
        self._looks = 0
        self.stateful = StatefulModules(modules_in(policy))
        self.rows_change_where: str | None = None
        self._touched: Tensors = {}

    def __call__(
        self, inputs: Tensors, state: Tensors, batch_size: Sequence[int], group_sizes: Mapping[str, int]
    ) -> Tensors:
        """What the policy returns beside its `inputs`, with each key of `stateful` under `"next"` too."""
        if (note := call_hook.get()) is not None:
            note(self._policy, inputs, state, batch_size, group_sizes)
        given = inputs | state
        if self._narrows:
            given |= {key: value.float() for key, value in inputs.items() if value.dtype is torch.float64}
        if self.stateful.has_starts:
            self.stateful.start(given, lambda key: len(batch_size) + (key[0] in group_sizes))
        output = self._run(nest(given, batch_size, group_sizes, self.device))
        if type(output) is not TensorDict:
            require_tensordict(output, "What a policy returns")
        written, self._touched = flatten(output), {}
        untracked = torch.is_inference_mode_enabled()  # Otherwise a tensor counts the writes into it.
        for key in inputs:
            if (value := written.pop(key, None)) is not None and (
                value is not given[key] or untracked or value._version
            ):
                self._touched[key] = value
        following = self.stateful.following(written)
        return following | written if following else written

    def require_same_inputs(self, shown: Callable[[Key], Array | None], recorded: Collection[Key]) -> None:
        """Refuse to record keys beside the actions if the last call gave an input other values than it was `shown`.

        The env's own values are recorded, and a loss could not compute those keys from them again.
        """
        touched, self._touched = self._touched, {}
        if not touched or not recorded or is_scoring.get():
            return
        if self.device.type not in ("cpu", "meta"):  # A look costs a copy, so take it on calls 1, 2, 4, 8 and so on.
            self._looks += 1
            if self._looks.bit_count() > 1:
                return
            touched = move({key: value.detach() for key, value in touched.items()}, CPU)
        if changed := [key for key in touched if (own := shown(key)) is not None and not has_values(touched[key], own)]:
            raise ArgumentError(
                f"The policy gave {', '.join(map(str, changed))} other values, and wrote {next(iter(recorded))} too. "
                "The env's own values are what is recorded, so a loss would not see what the policy saw. Write the "
                "new values under a key of your own."
            )

    def _run(self, given: TensorDictBase) -> Any:
        stateful, mark = self.stateful, self.stateful.step_mark()
        try:
            output = (
                self._policy(given.reshape(-1)).reshape(given.shape) if stateful.needs_flat else self._policy(given)
            )
        except Exception as error:
            stateful.explain(error)
            raise
        if self.rows_change_where and stateful.step_mark() is not mark:
            raise ArgumentError(
                f"{type(stateful.transformer).__name__} keeps its state by the row of its input, and "
                f"{self.rows_change_where} a row is another agent from call to call. Use it for one group or the whole "
                "env in a rollout or a plain Collector, or use a module that writes its state under 'next', such as "
                "GRUModule."
            )
        return output


def has_values(tensor: torch.Tensor, array: Array) -> bool:
    """Whether `tensor` is `array`, perhaps cast or reshaped."""
    if tensor.is_meta:
        return True
    values = to_array(tensor)
    if values.size != array.size:
        return False
    if values.dtype != array.dtype or tensor.dtype is torch.bfloat16:
        array = to_array(torch.from_numpy(np.array(array)).to(tensor.dtype))
    return values.tobytes() == array.tobytes() or np.array_equal(values.ravel(), array.ravel(), equal_nan=True)
