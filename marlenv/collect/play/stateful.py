"""TorchRL's modules that keep their state outside `"next"`.

TorchRL's collector hands every key back to the policy, and marlenv only the state. So it has to know which that is.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from marlenv._errors import ArgumentError, EnvStateError, MarlEnvError
from marlenv.collect.play.memory import Position, in_mid_episode
from marlenv.data.leaves import Key
from marlenv.data.tensors import Tensors, as_path, per_row
from marlenv.pool.pool import Pool

_NOISE = {"_ou_prev_noise", "_ou_steps"}  # OrnsteinUhlenbeckProcessModule reads these without declaring it.
_NEED_PRIMERS = {"LowLevelController", "RSSMStateEstimatorV3"}

# For each module that keeps its state inside itself, its `step_mark` and the envs' position when its last run ended.
_LEFT: weakref.WeakKeyDictionary[Module, tuple[object, Position]] = weakref.WeakKeyDictionary()


class StatefulModules:
    """The modules of one policy that keep state outside `"next"`. It contains each key that they read back.

    Attributes:
        transformer: A Transformer, which keeps its state inside itself, by the row of its input, if there is one.
        has_starts: Whether `start` has anything to do.
        needs_flat: The policy takes no more than one batch dimension.
    """

    def __init__(self, modules: Iterable[Module]) -> None:
        self._keys: set[Key] = set()
        self._needy: set[str] = set()
        self._draws: dict[Key, Callable[[Tensor], Tensor]] = {}
        self._counters: list[Key] = []
        self.transformer: Module | None = None
        for module in modules:
            self._add(module)
        self.has_starts = bool(self._draws or self._counters)
        self.needs_flat = bool(self._counters)

    def __contains__(self, key: Any) -> bool:
        return key in self._keys or key[-1] in _NOISE

    def start(self, inputs: Tensors, dims: Callable[[Key], int]) -> None:
        """Give a start of its own to the state that is all zeros. `dims` counts a key's batch dimensions."""
        for key, draw in self._draws.items():
            if (state := inputs.get(key)) is not None:
                is_new = ((state == 0) & ~state.signbit()).reshape(*state.shape[: dims(key)], -1).all(-1)
                inputs[key] = torch.where(per_row(is_new, state), draw(state), state)
        for key in self._counters:  # It plans on "is_init", but an agent's first turn may come later.
            is_init = inputs[("is_init",)]
            inputs[("is_init",)] = is_init | (inputs[key] == 0 if key in inputs else True)

    def following(self, written: Tensors) -> Tensors:
        """The state keys among those `written`, under `"next"`."""
        kept = {key: value for key, value in written.items() if key in self._keys or key[-1] in _NOISE}
        if not kept:
            return kept
        for key in kept.keys() & self._draws.keys():  # Zeros that were drawn get a minus sign, so `start` leaves them.
            kept[key] = kept[key].masked_fill(kept[key] == 0, -0.0)
        return {("next", *key): value for key, value in kept.items()}

    def step_mark(self) -> object:
        """A value that changes whenever the Transformer takes a step."""
        return self.transformer and vars(self.transformer).get("_positions")

    def pause(self, pool: Pool) -> None:
        """Note which episodes the Transformer holds, at the end of a run."""
        if self.transformer is not None:
            _LEFT[self.transformer] = self.step_mark(), Position(pool)

    def require_episodes(self, pool: Pool, mark: object) -> None:
        """Refuse a run's first step if the Transformer, which had `mark`, took it without the episodes so far."""
        if self.transformer is None or self.step_mark() is mark:  # It may be a critic's, and never play.
            return
        lost, (left, position) = in_mid_episode(pool), _LEFT.get(self.transformer, (None, None))
        if position is not None and left is mark:
            lost &= ~position.matches(pool)
        if lost.any():
            raise EnvStateError(
                f"A {type(self.transformer).__name__} keeps its episodes inside itself, and does not hold those under "
                "way: it has played elsewhere, or the games were loaded or moved without it. To go on with new "
                "episodes, loop over the collector again, or leave tensordict= out of rollout. To avoid this, give "
                "each use a copy.deepcopy of its own, and load a collector's state with games=False."
            )

    def explain(self, error: Exception) -> None:
        """Raise a clearer error if the policy's is that of a module without its first state."""
        if self._needy and not isinstance(error, MarlEnvError):
            raise ArgumentError(
                f"{min(self._needy)} takes its state from a TensorDictPrimer, which marlenv does not run. "
                "Collect with TorchRL's own collector, on marlenv.interop.torchrl.to_torchrl(env)."
            ) from error

    def _add(self, module: Any) -> None:
        kinds = _kinds(module)
        self._needy |= kinds & _NEED_PRIMERS
        if "TransformerModule" in kinds:
            self.transformer = module
        elif "ConsistentDropoutModule" in kinds:
            self._draws[as_path(module.in_keys[1])] = lambda mask: module.consistent_dropout.make_mask(input=mask)
        elif "MultiStepActorWrapper" in kinds:
            self._counters.append(as_path(module.counter_key))
            self._keys.update(self._counters, map(as_path, module._actor_keys_map.values()))
        elif "gSDEModule" in _kinds(dict(module._modules.items()).get("module")) and hasattr(module, "out_keys"):
            self._draws[as_path(module.out_keys[-1])] = torch.randn_like
        self._keys.update(self._draws)


def _kinds(module: object) -> set[str]:
    cls: Any = type(module)
    return _names_of(cls)


@functools.lru_cache(maxsize=256)
def _names_of(cls: type) -> set[str]:
    """The names of a class and its bases that are TorchRL's, which need not be installed."""
    return {kind.__name__ for kind in cls.__mro__ if kind.__module__.startswith("torchrl.")}
