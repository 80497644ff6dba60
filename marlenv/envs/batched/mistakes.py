"""Saying what an author needs to know when their `reset` or `step` raises."""

import re
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

from marlenv._errors import EnvDataError, MarlEnvError
from marlenv.data.leaves import Array
from marlenv.envs.batched.env import BatchedEnv, declaration_of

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


def explain(error: Exception, env: BatchedEnv, method: str, ids: Array) -> None:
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
