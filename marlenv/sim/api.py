"""Telling a PettingZoo env from other things."""

from pettingzoo import AECEnv, ParallelEnv


def is_env(thing: object) -> bool:
    """Whether `thing` is a PettingZoo env, as opposed to a way to make one."""
    return isinstance(thing, AECEnv | ParallelEnv)
