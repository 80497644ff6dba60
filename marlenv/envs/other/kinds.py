"""Telling which API an object has, and what to say of one that cannot be played."""

import inspect
from typing import Any

from gymnasium import spaces

from marlenv._errors import ArgumentTypeError
from marlenv.envs.other.adapter import OLD_GYM, ParallelAdapter, can_play
from marlenv.envs.other.dicts import DictAdapter, has_dicts
from marlenv.envs.other.rllib import RLlibAdapter, is_rllib
from marlenv.envs.other.tuples import TupleAdapter, count_entries, has_tuples
from marlenv.envs.pettingzoo.wrappers import unwrapped

_AS_BATCHED = (
    "Wrap it as a marlenv.BatchedEnv with restorable=False, as the docs show under 'Batched envs', or give a "
    "task that makes one game."
)
_TAKEN = (
    "marlenv takes a PettingZoo env, a Gymnasium env whose action and observation spaces are Tuples or Dicts with "
    "an entry for each agent, an RLlib MultiAgentEnv, or a marlenv.BatchedEnv."
)


def adapt(env: Any, task: str) -> ParallelAdapter:
    """`env`, which is no PettingZoo env, as a Parallel env."""
    if (objection := _objection(env)) is not None:
        raise ArgumentTypeError(
            f"Task {task!r} gave {type(unwrapped(env)).__name__}, which is no PettingZoo env. {objection}"
        )
    if is_rllib(env):
        return RLlibAdapter(env)
    return TupleAdapter(env) if has_tuples(env) else DictAdapter(env)


def _objection(env: Any) -> str | None:
    """What `env` looks like and what to do, unless an adapter takes it."""
    if not can_play(env):
        return f"It lacks reset or step. {_TAKEN}"
    core = unwrapped(env)
    is_vmas = all(hasattr(core, name) for name in ("num_envs", "world")) or type(core).__module__.startswith("vmas.")
    if is_vmas and (env is core or getattr(core, "num_envs", 1) != 1 or not has_tuples(env)):
        return f"It looks like a VMAS env, which steps a batch of games as tensors. {_AS_BATCHED}"
    if hasattr(env, "single_action_space") or getattr(env, "num_envs", 1) not in (1, None):
        return f"It looks like a vector env, which steps a batch of games. {_AS_BATCHED}"
    actions = getattr(env, "action_space", None)
    if type(actions).__module__.startswith("gym."):
        return f"Its spaces come from the package gym. {OLD_GYM}"
    takes_seed = _takes_seed(env.reset) and _takes_seed(getattr(core, "reset", env.reset))
    if not takes_seed and (actions is not None or is_rllib(env)):
        return f"Its reset takes no seed. {OLD_GYM}"
    if is_rllib(env) or has_tuples(env) or has_dicts(env):
        return None
    if entries := count_entries(actions):
        return (
            f"It looks like a single-agent env whose action has {entries} parts, since its observation space is no "
            f"Tuple of {entries}. If those are agents, give it a Tuple observation space with an entry for each. "
            "For one agent, use Gymnasium itself or TorchRL's GymEnv."
        )
    if isinstance(actions, spaces.Space):
        return (
            f"It looks like a single-agent Gymnasium env, with the action space {actions}. For one agent, use "
            f"Gymnasium itself or TorchRL's GymEnv. {_TAKEN}"
        )
    return _TAKEN


def _takes_seed(reset: Any) -> bool:
    try:
        inspect.signature(reset).bind_partial(seed=0)
    except TypeError:
        return False
    except ValueError:  # A method of an extension module may have no signature.
        pass
    return True
