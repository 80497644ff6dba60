"""A second device for torch that holds real values, is as strict as a GPU, and counts what would make the host wait.

`install` changes the whole process for good, so only the checks in `test/data/on_device` call it.
"""

import contextlib
from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = "emulated"
CPU, aten = torch.device("cpu"), torch.ops.aten

_TAKE_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_READ_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Backend(backend_registration._DummyBackendModule):
    """What torch finds as `torch.emulated`."""

    def __init__(self):
        self.has_float64, self.generator, self.events = True, torch.Generator(), Counter()
        self.kernels = None

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def synchronize(self, device=None):
        self.events["waits"] += 1

    def get_amp_supported_dtype(self):
        return []


BACKEND = Backend()


def install(*, has_float64):
    """Give torch the device. Without float64, it refuses such tensors as Apple's GPUs do."""
    BACKEND.has_float64 = has_float64
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=BACKEND)
    torch.autograd.set_multithreading_enabled(False)
    BACKEND.kernels = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default, *_RANGES):
        BACKEND.kernels.impl(factory, lambda *args, op=factory, **kwargs: _compute(op, args, kwargs), "PrivateUse1")
    BACKEND.kernels.impl("_copy_from", lambda source, target, non_blocking=False: _copy(target, source), "PrivateUse1")


@contextlib.contextmanager
def counting():
    """Yields the block's `"copies"` in both directions, and its other `"waits"` for a value."""
    BACKEND.events = Counter()
    yield BACKEND.events
    BACKEND.events = Counter()


class Remote(torch.Tensor):
    """A tensor on the device. Its values are `held` in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64 and not BACKEND.has_float64:
            raise TypeError("The emulated device has no float64.")
        form = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=torch.device(NAME, 0), **form)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # Only inference mode leaves these whole.
            return op.decompose(*args, **kwargs)
        if op is aten.copy_.default:
            return _copy(*args[:2])
        if kwargs.get("device") == CPU:
            BACKEND.events["copies"] += op is aten._to_copy.default
            return op(*_on_host(args), **kwargs)
        _check(op, args, kwargs)
        result = _compute(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            return return_and_correct_aliasing(op, args, kwargs, result)
        return kwargs.get("out", args[0]) if op._schema.is_mutable and isinstance(result, Remote) else result

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the emulated device is no array. Call cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "held"})
        return twin

    def __repr__(self):
        return f"Remote({self.held})"


def _each_tensor(change, value):
    """`value` with its tensors changed. torch's own tree_map would be most of the checks' time."""
    if isinstance(value, list | tuple):
        return type(value)([_each_tensor(change, part) for part in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _on_host(value):
    return _each_tensor(lambda tensor: getattr(tensor, "held", tensor), value)


def _copy(target, source):
    BACKEND.events["copies"] += isinstance(target, Remote) != isinstance(source, Remote)
    _on_host(target).copy_(_on_host(source))
    return target


def _check(op, args, kwargs):
    """Refuse what CUDA would, and count what it would copy or wait for."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} got a CPU generator for the emulated device.")
    if op.overloadpacket in _TAKE_INDICES:
        for index in (index for index in args[1] if index is not None):
            BACKEND.events["copies"] += not isinstance(index, Remote)
            BACKEND.events["waits"] += isinstance(index, Remote) and index.dtype is torch.bool
        args = (args[0], *args[2:])
    else:
        BACKEND.events["waits"] += any(tag in op.tags for tag in _READ_VALUES)
    tensors = []
    _each_tensor(tensors.append, [*args, *kwargs.values()])
    for tensor in tensors:
        if not isinstance(tensor, Remote) and "device" not in kwargs:
            is_target = tensor is args[0] and (op._schema.is_mutable or op.overloadpacket in _TAKE_INDICES)
            if tensor.ndim or is_target:
                raise RuntimeError(f"{op} got tensors on both the CPU and the emulated device.")


def _compute(op, args, kwargs):
    kwargs = {name: CPU if name == "device" else _on_host(value) for name, value in kwargs.items()}
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        return _each_tensor(Remote, op(*_on_host(args), **kwargs))


@contextlib.contextmanager
def _own_generator():
    outer = torch.get_rng_state()
    torch.set_rng_state(BACKEND.generator.get_state())
    try:
        yield
    finally:
        BACKEND.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)
