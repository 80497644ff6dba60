"""Telling a PettingZoo env from other things, and one API from the other."""

from pettingzoo import AECEnv, ParallelEnv

_METHODS = ("reset", "step", "action_space")


def is_env(thing: object) -> bool:
    """Whether `thing` is a PettingZoo env, as opposed to a way to make one.

    It needs no base class. A Gymnasium env does not pass, since its `action_space` is no method.
    """
    if isinstance(thing, AECEnv | ParallelEnv):
        return True
    return not isinstance(thing, type) and all(callable(getattr(thing, name, None)) for name in _METHODS)


def is_parallel(env: object) -> bool:
    """Whether an env has the Parallel API. Without a base class, one that has no turn methods does."""
    if isinstance(env, AECEnv | ParallelEnv):
        return isinstance(env, ParallelEnv)
    return not (hasattr(env, "last") or hasattr(env, "agent_iter"))
