"""The sim of a batched env: it hands the env its arrays, calls it, and has its frames written."""

import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError, MarlEnvError
from marlenv.data.chance import pcg
from marlenv.data.chance.seeds import NO_SEED, fresh_seeds
from marlenv.data.frames import Buffers
from marlenv.data.leaves import Array
from marlenv.envs.batched.arrays import EnvArrays
from marlenv.envs.batched.copying import ALL, Index
from marlenv.envs.batched.env import BatchedEnv, declaration_of
from marlenv.envs.batched.framer import Framer


class BatchedSim:
    """Resets and steps some rows of a `BatchedEnv`.

    Attributes:
        unseeded: The envs whose own generator, if they keep one, has had neither a seed nor a saved game.
    """

    def __init__(self, env: BatchedEnv, buffers: Buffers) -> None:
        self._env, self.arrays = env, EnvArrays(declaration_of(env), buffers.current)
        self._everyone = np.arange(self.arrays.num_envs)
        self.framer = _framer_for(env, self.arrays)(self.arrays, buffers)
        vars(env).update(self.arrays.attributes)
        self._has_on_seed = type(env).on_seed is not BatchedEnv.on_seed
        self._seed_generators = _quickest_seeding(env)
        self.unseeded = np.ones(self.arrays.num_envs, bool)

    def seed(self, ids: Array, seeds: Array | None) -> None:
        """Give a new generator to each env that has a seed."""
        if seeds is None:
            return
        (_seed_generators if seeds.dtype == object else self._seed_generators)(self._env.rng, ids, seeds)
        if self._has_on_seed and len(seeded := ids[given := seeds != NO_SEED]):
            self._run("on_seed", seeded, seeds[given])
            self.unseeded[seeded] = False

    def reset(self, ids: Array, options: Any) -> None:
        """Start new episodes."""
        if self._has_on_seed and len(unseeded := ids[self.unseeded[ids]]):
            self.seed(unseeded, fresh_seeds(len(unseeded)))  # Otherwise they would all play the same games.
        ids, index = self._index(ids)
        self.framer.clear(ids, index)
        self._run("reset", ids, options)
        if len(self.framer.show(ids, index, is_init=True)):
            raise EnvDataError("The env has no live agent after reset. Leave one `present`, with neither flag set.")

    def step(self, ids: Array) -> Array:
        """Take one step, and return the ids whose episode ended."""
        ids, index = self._index(ids)
        self.framer.prepare(ids, index)
        self._run("step", ids)
        return self.framer.show(ids, index, is_init=False)

    def _index(self, ids: Array) -> tuple[Array, Index]:
        return (self._everyone, ALL) if len(ids) == len(self._everyone) else (ids, ids)

    def _run(self, method: str, ids: Array, *arguments: Any) -> None:
        try:
            result = getattr(self._env, method)(ids.copy(), *arguments)
        except Exception as error:
            _explain(error, self._env, method, ids)
            raise
        if result is not None:
            raise EnvDataError(
                f"{type(self._env).__name__}.{method} returned a {type(result).__name__}, which marlenv would not "
                "read. Return nothing, and write into self.observation, self.reward and the other arrays."
            )


def _seed_generators(generators: Array, ids: Array, seeds: Array) -> None:
    given = seeds != NO_SEED
    generators[ids[given]] = pcg.seeded(seeds[given])


def _quickest_seeding(env: BatchedEnv) -> Callable[[Array, Array, Array], None]:
    if not declaration_of(env).compiled:
        return _seed_generators
    from marlenv.envs.batched.compiled.seeding import seed_generators

    return seed_generators


def _framer_for(env: BatchedEnv, arrays: EnvArrays) -> type[Framer]:
    if declaration_of(env).compiled:
        from marlenv.envs.batched.compiled.framer import CompiledFramer

        if CompiledFramer.suits(arrays):
            return CompiledFramer
    return Framer


_MISFIT = re.compile(r"broadcast|shape mismatch|with a sequence|Cannot cast|out of bounds for u?int|too many indices")


def named_arrays(env: BatchedEnv) -> Iterator[tuple[str, Array]]:
    """Every array that marlenv gave the env, with the name that its author would write after `self.`."""

    def walk(name: str, tree: Any) -> Iterator[tuple[str, Array]]:
        if isinstance(tree, np.ndarray):
            yield name, tree
        for key, part in tree.items() if isinstance(tree, dict) else ():
            yield from walk(f"{name}[{key!r}]", part)

    for name in (*BatchedEnv.__annotations__, *declaration_of(env).arrays):
        yield from walk(name, vars(env).get(name))


def _explain(error: Exception, env: BatchedEnv, method: str, ids: Array) -> None:
    """Raise an `EnvDataError` if `error` is NumPy's for a shape or dtype. To another, add a note if that may help."""
    if isinstance(error, MarlEnvError) or not isinstance(error, ValueError | TypeError | LookupError | OverflowError):
        return
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.line]
    words = {word for line in lines for word in re.findall(r"\w+", line)}
    arrays = dict(named_arrays(env))
    used = {name: array for name, array in arrays.items() if name.partition("[")[0] in words}
    facts = [f"It was called for {len(ids)} of its {env.num_envs} envs. Each array has a row for each env:"]
    facts += [f"  self.{name} is {array.dtype} of shape {array.shape}" for name, array in (used or arrays).items()]
    if "state" in words and vars(env).get("state", ()) is None:
        facts = ["self.state is None unless the user passes return_state=True. Write it `if self.state is not None`."]
    elif not _MISFIT.search(str(error)):
        if used:
            error.add_note("\n".join(facts))
        return
    where = f", in `{lines[-1]}`" if lines else ""
    opening = f"{type(env).__name__}.{method} does not fit its arrays{where}: {str(error).strip().rstrip('.')}."
    raise EnvDataError("\n".join([opening, *facts])) from error
