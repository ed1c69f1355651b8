"""Repeats an operation's launches without planning them again, which is most of what a small call costs the host."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, cast, get_args, get_origin

import torch
import triton
from triton.backends.nvidia.driver import wrap_handle_tensordesc

from mxgpu._launch import Launch, Trace, is_intercepted, tracing

_P = ParamSpec("_P")
_MOST_REMEMBERED = 8192
# What starts a plan's kernels, for each stream and set of addresses. torch's allocator hands out the same ones again.
_encoded: dict[tuple[Any, ...], list[tuple[Callable[..., None], tuple[Any, ...]]]] = {}
_kept: ContextVar[tuple[Any, ...]] = ContextVar("kept")


class _NotRepeatable(Exception):
    pass


class _Step:
    """One launch of a compiled kernel, with holes where the tensors go. It keeps no tensor alive.

    Triton's launcher encodes the tensor descriptors in Python, and then calls a function in C. A copy of it that stops
    short of that gives arguments with which `start`, the function itself, can be called again and again.
    """

    def __init__(self, launch: Launch, compiled: Any, addresses: list[int]) -> None:
        if compiled.metadata.target.backend != "cuda" or compiled.metadata.global_scratch_size:
            raise _NotRepeatable
        self._grid = (*launch.grid, 1, 1)[:3]
        self._kernel = compiled.function, compiled.packed_metadata, None, None, None
        self._args = [*launch.args, *(launch.constants[name] for name in launch.kernel.arg_names[len(launch.args) :])]
        self._pointers: list[tuple[int, int]] = []
        self._descriptors: list[tuple[int, int, Any]] = []
        for place, argument in enumerate(self._args):
            if isinstance(argument, torch.Tensor):
                self._pointers.append((place, _source(argument, addresses)))
                self._args[place] = None
            elif hasattr(argument, "block_shape"):
                self._descriptors.append((place, _source(argument.base, addresses), _based_on(argument, None)))
                self._args[place] = None
        start = compiled.run.launch
        self.start = inspect.getclosurevars(start).nonlocals["launcher"] if self._descriptors else start
        self._encoder = copy.copy(compiled.run)
        self._encoder.launch = wrap_handle_tensordesc(_keep, compiled.src.signature, compiled.metadata.tensordesc_meta)

    def encode(self, tensors: list[Any], addresses: list[int], stream: int) -> tuple[Any, ...]:
        args = self._args.copy()
        for place, source in self._pointers:
            args[place] = addresses[source]
        for place, source, descriptor in self._descriptors:
            args[place] = _based_on(descriptor, tensors[source])
        self._encoder(*self._grid, stream, *self._kernel, *args)
        return _kept.get()


def _keep(*args: Any) -> None:
    _kept.set(args)


def _based_on(descriptor: Any, base: torch.Tensor | None) -> Any:
    """A copy that skips the checks, which the first one passed."""
    other = object.__new__(type(descriptor))
    vars(other).update(vars(descriptor), base=base)
    return other


def _source(tensor: torch.Tensor, addresses: list[int]) -> int:
    if addresses.count(tensor.data_ptr()) != 1:
        raise _NotRepeatable
    return addresses.index(tensor.data_ptr())


class _Plan:
    def __init__(self, trace: Trace, addresses: list[int]) -> None:
        if not trace.launches:
            raise _NotRepeatable
        self._scratch = [(len(each), each.dtype, each.device) for each in trace.scratch]
        known = addresses + [each.data_ptr() for each in trace.scratch]
        self._steps = [_Step(launch, compiled, known) for launch, compiled in trace.launches]
        self._current_stream = triton.runtime.driver.active.get_current_stream

    def run(self, tensors: list[Any], addresses: list[int], index: int) -> None:
        for size, dtype, device in self._scratch:
            tensors.append(torch.empty(size, dtype=dtype, device=device) if size else None)
            addresses.append(tensors[-1].data_ptr() if size else 0)
        stream = self._current_stream(index)
        key = self, stream, *addresses
        if (encoded := _encoded.get(key)) is None:
            encoded = [(step.start, step.encode(tensors, addresses, stream)) for step in self._steps]
            _remember(_encoded, key, encoded)
        for start, args in encoded:
            start(*args)


def _remember(memory: dict[Any, Any], key: object, value: object) -> None:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value


def replayed(function: Callable[_P, None]) -> Callable[_P, None]:
    """Remember what `function` launches for each geometry of its tensors and each value of its other arguments.

    Arguments are positional, and the first is a tensor. If the function launches at all, it must write to them only
    through launches. A call that hands a kernel anything but its own tensors and `scratch` is planned every time.
    """
    kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    tensor_places = [place for place, kind in enumerate(kinds) if torch.Tensor in (kind, *get_args(kind))]
    sequence_places = [place for place, kind in enumerate(kinds) if get_origin(kind) is Sequence]
    direct = cast(Callable[..., None], function)
    plans: dict[tuple[Any, ...], _Plan | None] = {}

    @functools.wraps(function)
    def call(*args: Any) -> None:
        index = args[0].get_device()
        if index < 0 or is_intercepted() or index != torch.cuda.current_device():
            return direct(*args)
        parts, tensors, addresses = [*args, index], [], []
        for place in tensor_places:
            if (tensor := args[place]) is not None:
                tensors.append(tensor)
                addresses.append(address := tensor.data_ptr())
                parts[place] = tensor.shape, tensor.stride(), tensor.dtype, address % 16
        for place in sequence_places:
            parts[place] = tuple(args[place])
        key = tuple(parts)
        if plan := plans.get(key):
            return plan.run(tensors, addresses, index)
        # One tensor that is passed twice would not show which of the two a kernel was given.
        if key in plans or len(set(addresses)) < len(addresses):
            return direct(*args)
        with tracing() as trace:
            direct(*args)
        try:
            plan = _Plan(trace, addresses)
        except _NotRepeatable:
            plan = None
        _remember(plans, key, plan)

    return cast(Callable[_P, None], call)
