"""`marlenv check --against`: play two tasks on the same seeds and actions, and find where they part."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from marlenv.cli.findings import Findings
from marlenv.collect.env.record import TOLERANCE
from marlenv.collect.env.vector import VectorEnv
from marlenv.data.leaves import Array, Arrays, Key
from marlenv.data.tensors import flatten

_EPISODES, _LEAST_STEPS = 2, 100  # For each env, however long they take.
_SECONDS = 5.0  # Of play after those, since a rule may come up once in thousands of steps.


class Comparison:
    """Two tasks in step. `names` are what the user calls them, and `settings` go to both."""

    def __init__(self, names: tuple[str, str], settings: dict[str, Any], seeds: list[int], findings: Findings) -> None:
        self._names, self._settings, self._seeds, self._findings = names, settings, seeds, findings
        self._episodes, self._steps = np.zeros((2, len(seeds)), int)
        self._groups: dict[str, list[Any]] = {}
        self._keys: list[Key] = []

    def run(self) -> str | None:
        """Add the first difference to the findings. If there is none, return a sentence that says so."""
        seeds, settings = self._seeds, dict(self._settings)
        parallel, closing = settings.pop("parallel"), self._findings.closing
        with (
            closing(VectorEnv(self._names[0], len(seeds), parallel, seed=seeds, **settings)) as mine,
            closing(VectorEnv(self._names[1], len(seeds), mine.parallel, seed=seeds, **settings)) as theirs,
        ):
            if difference := next(self._in_form(mine, theirs), None) or self._play(mine, theirs):
                self._findings.add_fault("against", difference)
                return None
        return f"{self._names[0]} gives the data of {self._names[1]} in {self._episodes.sum():,} episodes."

    def _in_form(self, mine: VectorEnv, theirs: VectorEnv) -> Iterator[str]:
        """The differences in groups, keys, shapes and dtypes. Notes the keys whose values can be compared."""
        self._groups = mine.group_map
        if mine.group_map != theirs.group_map:
            yield f"The agents differ:{self._both(mine.group_map, theirs.group_map)}"
        one, other = (_forms(env.fake_tensordict()) for env in (mine, theirs))
        for key in one | other:
            if key in one and key in other:
                self._keys.append(key)
            elif {"info", "info_mask"} & set(key[:2]):
                if "info" in key[:2]:
                    owner = self._names[key in other]
                    self._findings.add_note(
                        ("only", key),
                        f"Only {owner} has {key}, so it is not compared. If the other gives it after the reset, "
                        "declare it with info_spaces=.",
                    )
                continue
            if one.get(key) != other.get(key):
                yield f"The tasks differ in {key}:{self._both(one.get(key, 'absent'), other.get(key, 'absent'))}"

    def _play(self, mine: VectorEnv, theirs: VectorEnv) -> str | None:
        inputs, taken, deadline = (mine.reset(), theirs.reset()), 0, 0.0
        while not (difference := self._in_values(*inputs)):
            if taken < _LEAST_STEPS or self._episodes.min() < _EPISODES:
                deadline = time.monotonic() + _SECONDS
            elif time.monotonic() >= deadline:
                break
            acted = mine.rand_action(inputs[0])
            inputs[1].update(acted.select(*((group, "action") for group in self._groups)))
            steps, inputs = zip(mine.step_and_maybe_reset(acted), theirs.step_and_maybe_reset(inputs[1]), strict=True)
            taken += 1
            self._findings.steps += len(self._seeds)
            if difference := self._in_values(steps[0]["next"], steps[1]["next"], mine.by_agent(acted, "action")):
                break
            ended = _arrays(steps[0]["next"])[("done",)][:, 0]
            self._episodes += ended
            self._steps = np.where(ended, 0, self._steps + 1)
        return difference

    def _in_values(self, mine: TensorDictBase, theirs: TensorDictBase, actions: Any = None) -> str | None:
        """The first difference between two frames, which follow `actions` or else a reset."""
        one, other = _arrays(mine), _arrays(theirs)
        found = {key: self._apart(key, one[key], other[key]) for key in self._keys if key in one and key in other}
        places = {key: np.argwhere(apart)[0].tolist() for key, apart in found.items() if apart.any()}
        if not places:
            return None
        key = min(places, key=lambda key: key[0] not in self._groups)  # An agent's key says more than the root's.
        row, *index = places[key]
        agent = f" of {self._groups[key[0]][index.pop(0)]!r}" if key[0] in self._groups else ""
        when = "the reset" if actions is None else f"step {self._steps[row]}"
        lines = [
            f"The tasks first differ after {when} of episode {self._episodes[row]} with seed {self._seeds[row]}, in "
            f"{key}{agent}{f' at {index}' if any(size > 1 for size in found[key].shape[1 + bool(agent) :]) else ''}:"
            f"{self._both(one[key][*places[key]], other[key][*places[key]])}"
        ]
        if actions is not None:
            chosen = ", ".join(f"{name!r}: {action}" for name, action in actions[row].items())
            lines.append(f"The actions on that step were {{{chosen}}}.")
        elif self._episodes[row] and not self._settings.get("reseed", True):
            lines.append("That episode had no seed. If a task then forgets its generator, leave reseed=False out.")
        if rest := [name for name in places if name != key and found[name][row].any()]:
            lines.append(f"They also differ there in {', '.join(map(str, rest))}.")
        return "\n".join(lines)

    def _apart(self, key: Key, one: Array, other: Array) -> Array:
        apart: Array = one != other
        if one.dtype.kind == "f" and apart.any():
            apart = ~np.isclose(one, other, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
            if not (apart.any() or np.array_equal(one, other, equal_nan=True)):
                self._findings.add_note("rounding", f"The tasks round {key} differently, by less than {TOLERANCE:g}.")
        return apart

    def _both(self, mine: Any, theirs: Any) -> str:
        return "".join(f"\n  {name}: {value!s}" for name, value in zip(self._names, (mine, theirs), strict=True))


def _arrays(tensordict: TensorDictBase) -> Arrays:
    return {key: tensor.numpy() for key, tensor in flatten(tensordict).items()}


def _forms(step: TensorDictBase) -> dict[Key, str]:
    arrays = _arrays(step.exclude("next")) | _arrays(step["next"])
    return {key: f"{array.dtype} {list(array.shape[1:])}" for key, array in arrays.items()}
