"""Checking an env's data against its specs."""

from marlenv._errors import EnvDataError
from marlenv.collect.env.base import EnvBase, driver_of
from marlenv.data.leaves import Key, Role
from marlenv.data.specs import CompositeSpec
from marlenv.data.tensors import flatten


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
