"""Envs that are made to be tried out and thrown away."""

import contextlib
import copy
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from marlenv.sim.wrappers import facade_of, unwrapped


@contextlib.contextmanager
def throwaway(make: Callable[[], Any]) -> Iterator[Any]:
    """An env that leaves no trace in warnings or in the global random generators."""
    with _traceless() as afterwards:
        env = make()
        _close_with(afterwards, env)
        yield env


@contextlib.contextmanager
def spare_for(env: Any) -> Iterator[Any]:
    """An env to survey in place of `env`, whose first episode may depend on the resets before it.

    A PettingZoo env serves itself, since its seeded data has always followed that reset.
    """
    if (facade := facade_of(env)) is None:
        yield env
        return
    with _traceless() as afterwards:
        spare = facade.make_another()
        if spare.unwrapped is not env.unwrapped:
            _close_with(afterwards, spare)
        else:  # The user built it. A copy may share what it has opened, and so is not closed.
            with contextlib.suppress(Exception):
                spare = copy.deepcopy(spare)
        yield spare


@contextlib.contextmanager
def _traceless() -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as afterwards:
        afterwards.enter_context(warnings.catch_warnings(action="ignore"))
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            afterwards.callback(torch.set_rng_state, torch.get_rng_state())
        yield afterwards


def _close_with(afterwards: contextlib.ExitStack, env: Any) -> None:
    classes = type(unwrapped(env)).__mro__
    # Envs that use pygame close with `pygame.quit()`, which takes other envs' fonts and windows.
    if not any(hasattr(sys.modules.get(cls.__module__), "pygame") for cls in classes):
        afterwards.callback(_close, env)


def _close(env: Any) -> None:
    with contextlib.suppress(Exception):  # The env that is kept will tell of it.
        env.close()
