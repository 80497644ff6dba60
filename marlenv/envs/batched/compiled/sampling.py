"""Random actions for compiled envs: the numbers of `NumpySampler`, drawn and used in one pass."""

import math

import numpy as np

from marlenv.data.chance import pcg
from marlenv.data.chance.sampling import JointDraw, Sampler, make_draw, noise_shapes
from marlenv.data.chance.seeds import ACTIONS, stream
from marlenv.data.chance.streams import Table
from marlenv.data.layout import Layout, mask_key
from marlenv.data.leaves import Array, Arrays
from marlenv.jit import _advanced, kernel


class CompiledSampler(Sampler):
    """The `Sampler` that needs numba."""

    def __init__(self, layout: Layout, num_envs: int, table: Table | None = None) -> None:
        super().__init__(num_envs, ACTIONS, table)
        shapes = noise_shapes(layout)
        self._width = sum(math.prod(shape) for shape in shapes.values())
        self._joint = [JointDraw(layout, agent) for agent in layout.joint_masks]
        self._parts = [
            (key, mask_key(key), shapes[key], None if leaf.kind == "discrete" and not self._joint else make_draw(leaf))
            for key, leaf in layout.actions.items()
        ]
        self._generators = np.zeros((num_envs, pcg.WORDS), np.uint64)
        self._stale, self._any_stale = np.ones(num_envs, bool), True  # Their generators are made at the next draw.

    def draw(self, ids: Array, masks: Arrays, actions: Arrays) -> None:
        """See `Sampler.draw`."""
        if self._any_stale:
            self._catch_up(np.flatnonzero(self._stale))
        noise: Arrays = {}
        for key, mask, shape, draw in self._parts:
            if draw is None:
                legal = np.ascontiguousarray(masks[mask]).reshape(len(ids), math.prod(shape[:-1]), shape[-1])
                actions[key][...] = _pick(self._generators, ids, legal).reshape(actions[key].shape)
            else:
                noise[key] = _noise(self._generators, ids, math.prod(shape)).reshape(len(ids), *shape)
                actions[key][...] = draw(noise[key], masks.get(mask))
        for redraw in self._joint:
            redraw(noise, masks, actions)
        self._taken[ids] += 1

    def take(self, ids: Array) -> Array:
        """See `Sampler.take`."""
        if self._any_stale:
            self._catch_up(np.flatnonzero(self._stale))
        return _take(self._generators, self._taken, ids, self._width)

    def choose(self, logits: Array, legal: Array, noise: Array) -> tuple[Array, Array]:
        """See `Sampler.choose`."""
        return _choose(logits, legal, noise)

    def _moved(self, ids: Array) -> None:
        self._any_stale = self._stale[ids] = True

    def _catch_up(self, ids: Array) -> None:
        self._generators[ids] = pcg.seeded(self._seeds[ids], (ACTIONS,))
        for env_id in ids[self._taken[ids] > 0].tolist():  # Only where another process drew.
            generator = stream(int(self._seeds[env_id]), ACTIONS).bit_generator
            self._generators[env_id] = pcg.row_of(generator.advance(int(self._taken[env_id]) * self._width))  # type: ignore[attr-defined]
        self._stale[ids] = self._any_stale = False


@kernel
def _pick(generators: Array, ids: Array, legal: Array) -> Array:
    """For each env and agent, the legal value that has the most noise."""
    picked = np.empty(legal.shape[:2], np.int64)
    for place, env in enumerate(ids):
        high, low = generators[env, pcg.HIGH], generators[env, pcg.LOW]
        step_high, step_low = generators[env, pcg.STEP_HIGH], generators[env, pcg.STEP_LOW]
        for agent in range(legal.shape[1]):
            best, most = 0, 0
            for value in range(legal.shape[2]):
                high, low, bits = _advanced(high, low, step_high, step_low)
                noise = np.int64(bits >> np.uint64(11)) * legal[place, agent, value]
                best, most = value if noise > most else best, max(noise, most)
            picked[place, agent] = best
        generators[env, pcg.HIGH], generators[env, pcg.LOW] = high, low
    return picked


@kernel
def _noise(generators: Array, ids: Array, width: int) -> Array:
    noise = np.empty((len(ids), width))
    for place, env in enumerate(ids):
        high, low = generators[env, pcg.HIGH], generators[env, pcg.LOW]
        step_high, step_low = generators[env, pcg.STEP_HIGH], generators[env, pcg.STEP_LOW]
        for column in range(width):
            high, low, bits = _advanced(high, low, step_high, step_low)
            noise[place, column] = np.int64(bits >> np.uint64(11)) * 2.0**-53
        generators[env, pcg.HIGH], generators[env, pcg.LOW] = high, low
    return noise


@kernel
def _take(generators: Array, taken: Array, ids: Array, width: int) -> Array:
    for env in ids:
        taken[env] += 1
    return _noise(generators, ids, width)


@kernel
def _choose(logits: Array, legal: Array, noise: Array) -> tuple[Array, Array]:
    """`softmax.choose`, in one pass over the rows."""
    rows, count = logits.shape
    chosen, log_probs = np.empty(rows, np.int64), np.empty(rows)
    options, sums = np.zeros(count, np.int64), np.zeros(count)
    for row in range(rows):
        size = 0
        for value in range(count):  # Listed without a branch, which the processor could not foresee.
            options[size] = value
            size += int(legal[row, value])
        best, most, total = options[0], -np.inf, 0.0
        for place in range(size):
            logit = logits[row, options[place]]
            best, most = options[place] if logit > most else best, max(most, logit)
        for place in range(size):
            total += np.exp(logits[row, options[place]] - most)
            sums[place] = total
        if np.isnan(total):
            best = options[0]
        elif len(noise):
            passed, target = 0, noise[row] * total
            for place in range(size - 1):
                passed += int(sums[place] <= target)
            best = options[passed]
        chosen[row], log_probs[row] = best, logits[row, best] - most - np.log(total)
    return chosen, log_probs
