"""The Modules, tensors and functions that go with an object when it is copied, as the pickler finds them."""

import io
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from marlenv.collect.play.copying import PolicyPickler


class Contents:
    """What an object holds, with what its closures hold. Classes and what is pickled by name are not entered."""

    def __init__(self, thing: object) -> None:
        finder = _Finder(io.BytesIO(), protocol=5)
        finder.found, finder.waiting = {}, [thing]
        while finder.waiting:
            finder.dump(finder.waiting.pop())
        self.modules = [one for one in finder.found.values() if isinstance(one, Module)]
        self.tensors = [one for one in finder.found.values() if isinstance(one, Tensor)]
        self.functions = [one for one in finder.found.values() if isinstance(one, FunctionType)]


class _Finder(PolicyPickler):
    found: dict[int, Any]
    waiting: list[object]

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, FunctionType):
            self.found[id(value)] = value
        if not isinstance(value, Module | Tensor | type | ModuleType | np.ndarray | torch.Generator):
            return None
        if id(value) not in self.found:
            self.found[id(value)] = value
            if isinstance(value, torch.jit.ScriptModule):
                self.waiting.append([*value.children(), *value.parameters(), *value.buffers()])
            elif isinstance(value, Module):
                reduced = self.reducer_override(value)
                self.waiting.append((value.__reduce_ex__(5) if reduced is NotImplemented else reduced)[1:3])
        return 0
