"""An action spec that draws legal actions.

TorchRL's `rand_action` draws from the action spec, and a `TransformedEnv` from a clone of it that
the transforms have edited. An env that overrides `rand_action` is refused there, so the spec does the work.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torchrl.data import Categorical, Composite, OneHot

from marlenv.collect.driver import Driver
from marlenv.data.layout import mask_key
from marlenv.data.leaves import Key
from marlenv.data.tensors import Tensors, nest
from marlenv.data.transfer import CPU, upload

Specs = dict[Key, Any]


def on_cpu(driver: Driver, keys: Iterable[Key]) -> Tensors:
    """Some leaves of the current frames of all envs, as tensors that have not gone to the env's device."""
    return upload(driver.copy(keys, driver.everyone), CPU)


class ActionSpec(Composite):  # type: ignore[misc]
    """A `Composite` whose draws, and those of its clones, are legal in the env as it is now.

    Once it is reshaped or pickled, or its env is closed, it draws as any `Composite` does.

    Attributes:
        follows_masks: Whether the env puts each step's masks on its leaves. In a clone they would go stale.
    """

    __module__ = "marlenv.migrate"  # Where pickles look for it.

    follows_masks = False
    _origin: "_SourceEnv | None" = None
    _matched: tuple[Specs, dict[Key, Key]] = {}, {}

    @classmethod
    def of(cls, plain: Composite, driver: Driver) -> "ActionSpec":
        """`plain`, tied to the env whose actions it describes."""
        spec = cls(dict(plain.items()), shape=plain.shape, device=plain.device)
        return _SourceEnv(driver, _leaves(spec)).tie(spec)

    def expire_masks(self) -> None:
        """Take the last step's masks off this spec and its clones, as the env is about to move.

        `EGreedyModule` leaves its mask on the spec that it was given, where it would narrow all later draws.
        """
        if self._origin:
            self._origin.expire_masks()

    def rand(self, shape: Any = None) -> Any:
        """Legal actions. Given the empty shape, as by `rand_action`, they come from the env's own stream.

        Without a shape they come from torch's generator, and only the illegal ones are drawn again.
        """
        origin = self._origin
        driver = origin.driver() if origin else None
        if origin is None or driver is None or not driver.is_open or shape:
            return super().rand(shape)
        specs = _leaves(self)
        sources = self._sources(origin, specs)
        legal = {} if self.follows_masks else _narrowed(driver, {sources[key]: specs[key] for key in sources})
        drawn = {key: spec.rand() for key, spec in specs.items() if shape is None or key not in sources}
        if shape is None:
            legal = on_cpu(driver, driver.mask_keys) | legal
        from_stream = shape is not None or driver.layout.joint_masks  # `_is_legal` looks at one part at a time.
        if from_stream or not all(
            _is_legal(drawn[key], specs[key], legal.get(mask_key(source))) for key, source in sources.items()
        ):
            actions = driver.random_actions(driver.everyone, legal)
            for key, source in sources.items():
                drawn[key] = _recast(torch.from_numpy(actions[source]), origin.specs[source], specs[key])
        ndim = len(self.shape)
        sizes = {name: s.shape[ndim] for name, s in self.items() if isinstance(s, Composite) and len(s.shape) > ndim}
        return nest(drawn, self.shape, sizes, self.device)

    def clone(self) -> "ActionSpec":
        """A copy that is tied to the same env. It lacks the masks that hold for this step only."""
        clone = self._tied(super().clone())
        if self._origin and self.follows_masks:
            copies = _leaves(clone)
            for key, mask in self._origin.padding.items():
                copies[key].mask = None if mask is None else mask.to(copies[key].device, copy=True)
        return clone

    def to(self, dest: Any) -> "ActionSpec":
        """This spec on another device or in another dtype, tied to the same env."""
        moved = super().to(dest)
        return self if moved is self else self._tied(Composite.to(self.clone(), dest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and bool(_plain(self) == _plain(other))

    __hash__ = Composite.__hash__

    def _sources(self, origin: "_SourceEnv", specs: Specs) -> dict[Key, Key]:
        """`origin.sources`, worked out again only when a leaf was replaced. Comparing specs is slow."""
        known = self._matched[0]
        if known.keys() != specs.keys() or any(known[key] is not spec for key, spec in specs.items()):
            self._matched = specs, origin.sources(specs)
        return self._matched[1]

    def _tied(self, spec: "ActionSpec") -> "ActionSpec":
        return self._origin.tie(spec) if self._origin else spec


class _SourceEnv:
    """The env behind a spec, and the leaves of its action spec before any transform."""

    def __init__(self, driver: Driver, specs: Specs) -> None:
        self.driver, self.specs = weakref.ref(driver), specs
        self.padding = _masks(specs)
        self._newly_tied: list[weakref.ref[ActionSpec]] = []
        self._lasting_masks: list[tuple[weakref.ref[Any], torch.Tensor | None]] = []

    def tie(self, spec: ActionSpec) -> ActionSpec:
        """Make `spec` one of this env's."""
        spec._origin = self
        self._newly_tied.append(weakref.ref(spec))
        return spec

    def expire_masks(self) -> None:
        """Give each tied leaf the mask that it had when the env first moved after the tie."""
        while self._newly_tied:
            leaves = _leaves(self._newly_tied.pop()())
            self._lasting_masks = [(leaf, mask) for leaf, mask in self._lasting_masks if leaf() is not None]
            self._lasting_masks += [(weakref.ref(leaves[key]), mask) for key, mask in _masks(leaves).items()]
        for reference, mask in self._lasting_masks:
            if (leaf := reference()) is not None and leaf.mask is not mask:
                leaf.mask = mask

    def sources(self, specs: Specs) -> dict[Key, Key]:
        """For each of `specs` that still holds one of the env's actions, the key of that action."""
        found = {key: key for key, spec in specs.items() if key in self.specs and _holds(spec, self.specs[key])}
        gone = [key for key in self.specs if key not in specs]
        for key in [key for key in specs if key not in self.specs]:  # Renamed, most likely within its group.
            if fitting := [source for source in gone if _holds(specs[key], self.specs[source])]:
                found[key] = next((source for source in fitting if source[0] == key[0]), fitting[0])
                gone.remove(found[key])
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # The env does not travel with its spec.


def _leaves(spec: Any, path: Key = ()) -> Specs:
    if not isinstance(spec, Composite):
        return {} if spec is None else {path: spec}
    return {key: leaf for name, child in spec.items() for key, leaf in _leaves(child, (*path, name)).items()}


def _masks(specs: Specs) -> dict[Key, torch.Tensor | None]:
    return {key: spec.mask for key, spec in specs.items() if isinstance(spec, Categorical | OneHot)}


def _plain(spec: Composite) -> Composite:
    return Composite(dict(spec.items()), shape=spec.shape, device=spec.device)


def _choices(spec: Any) -> tuple[int, int] | None:
    """How many choices a discrete spec makes, and the most values that one of them has."""
    if isinstance(spec, OneHot):
        return spec.shape[:-1].numel(), spec.shape[-1]
    if isinstance(spec, Categorical):
        return spec.shape.numel(), int(spec.nvec.max()) if hasattr(spec, "nvec") else spec.n
    return None


def _holds(spec: Any, own: Any) -> bool:
    """Whether `spec` is `own`, or another encoding of the same choices."""
    if spec is own:
        return True
    theirs, ours = _choices(spec), _choices(own)
    if theirs and ours:
        return theirs[0] == ours[0] and theirs[1] >= ours[1]
    return bool(own.to(spec.device) == spec)


def _narrowed(driver: Driver, specs: Specs) -> Tensors:
    """Where a transform such as `ActionMask` has put a mask on a spec, what both it and the env allow."""
    given = {mask_key(key): spec.mask for key, spec in specs.items() if getattr(spec, "mask", None) is not None}
    masks = on_cpu(driver, [key for key in driver.mask_keys if key in given])
    for key, legal in masks.items():
        if given[key].shape == legal.shape:
            both = legal & given[key].cpu()
            masks[key] = torch.where(both.any(-1, keepdim=True), both, legal)
    return masks


def _indices(action: torch.Tensor, spec: Any) -> torch.Tensor:
    return action.long().argmax(-1) if isinstance(spec, OneHot) else action.long()


def _is_legal(action: torch.Tensor, spec: Any, legal: torch.Tensor | None) -> bool:
    if legal is None:
        return True
    chosen = _indices(action, spec).cpu().reshape(*legal.shape[:-1], 1) == torch.arange(legal.shape[-1], device=CPU)
    return bool((chosen & legal).any(-1).all())


def _recast(action: torch.Tensor, own: Any, spec: Any) -> torch.Tensor:
    """An action of the spec `own` in the encoding of `spec`."""
    if isinstance(own, OneHot) or isinstance(spec, OneHot):
        action = _indices(action, own)
        if isinstance(spec, OneHot):
            action = torch.nn.functional.one_hot(action, spec.shape[-1])
    if action.shape != spec.shape:
        action = action.reshape(spec.shape)
    return action.to(spec.dtype).to(spec.device)
