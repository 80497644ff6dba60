"""Keeps a tool that carries work from batch to batch from being saved or used when it is half changed.

Threads take turns. A call that was broken off, or that a signal handler looks in on, counts as having dropped the work
under way, since pieces of two episodes could otherwise be joined.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from marlenv._errors import MarlEnvError
from marlenv._locks import Lock

_Tool = TypeVar("_Tool")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

_LOCKS: weakref.WeakKeyDictionary[Any, Lock] = weakref.WeakKeyDictionary()  # Here, so that a tool can be pickled.
_MIDWAY = "_is_midway"


def changes(
    method: Callable[Concatenate[_Tool, _Arguments], _Result],
) -> Callable[Concatenate[_Tool, _Arguments], _Result]:
    """For a method that changes what the tool carries. It must refuse its input only before it does."""

    @functools.wraps(method)
    def guarded(tool: Any, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with _LOCKS.setdefault(tool, Lock()).claim(), torch.no_grad():
            if vars(tool).get(_MIDWAY):
                tool.reset()
            vars(tool)[_MIDWAY] = True
            try:
                result = method(tool, *args, **kwargs)
            except MarlEnvError:
                vars(tool)[_MIDWAY] = False
                raise
            vars(tool)[_MIDWAY] = False
            return result

    return guarded


def reads(method: Callable[[_Tool], _Result]) -> Callable[[_Tool], _Result]:
    """For a method that saves what the tool carries."""

    @functools.wraps(method)
    def guarded(tool: Any) -> _Result:
        with _LOCKS.setdefault(tool, Lock()).claim():
            if vars(tool).get(_MIDWAY):
                (tool := copy.copy(tool)).reset()
            return method(tool)

    return guarded
