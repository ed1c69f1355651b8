"""The one door through which kernels are launched, and what they are launched on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np
import torch
import triton
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

_P = ParamSpec("_P")
_INTERPRETED: bool = triton.knobs.runtime.interpret
_SWIZZLE_128_BYTES = 3  # as CUDA numbers it


@dataclass(frozen=True)
class Target:
    """`Target("cuda", 90)`, `Target("hip", "gfx942")` or `Target("interpreter", 0)`."""

    backend: str
    arch: int | str
    processors: int = 132

    @property
    def interpreted(self) -> bool:
        return self.backend == "interpreter"

    @property
    def sm(self) -> int:
        """The compute capability, or 0 where PTX does not run."""
        return int(self.arch) if self.backend == "cuda" else 0


@dataclass(kw_only=True)
class BoxedDescriptor(TensorDescriptor):  # type: ignore[misc]
    """TMA copies a `box` of any size, while Triton believes in `block_shape`, and only tells it where to start."""

    box: list[int]
    swizzled: bool


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]


@dataclass(frozen=True)
class Trace:
    """The launches that were run, each with its compiled kernel, and the scratch memory that was taken."""

    launches: list[tuple[Launch, Any]]
    scratch: list[torch.Tensor]


_INTERPRETER = Target("interpreter", 0, processors=2)
_recording: ContextVar[tuple[Target, list[Launch]] | None] = ContextVar("recording", default=None)
_tracing: ContextVar[Trace | None] = ContextVar("tracing", default=None)


@contextmanager
def recording(target: Target) -> Iterator[list[Launch]]:
    """Collect the launches that `target` would get, and run none of them."""
    launches: list[Launch] = []
    token = _recording.set((target, launches))
    try:
        yield launches
    finally:
        _recording.reset(token)


@contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace([], [])
    token = _tracing.set(trace)
    try:
        yield trace
    finally:
        _tracing.reset(token)


def is_intercepted() -> bool:
    """Whether launches must pass through `launch`, rather than go straight to the GPU."""
    return _INTERPRETED or _recording.get() is not None or _tracing.get() is not None


@functools.cache
def _gpu_target(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Target("hip", card.gcnArchName.split(":")[0], card.multi_processor_count)
    return Target("cuda", 10 * card.major + card.minor, card.multi_processor_count)


def target_of(tensor: torch.Tensor) -> Target:
    if recorder := _recording.get():
        return recorder[0]
    if _INTERPRETED:
        return _INTERPRETER
    if not tensor.is_cuda:
        raise ValueError(
            f"expected tensors on a GPU, got one on {tensor.device}; "
            "to run the kernels on the CPU, set TRITON_INTERPRET=1 before Triton is imported"
        )
    return _gpu_target(tensor.get_device())


def on_hopper(tensor: torch.Tensor) -> bool:
    """Unlike `target_of`, this can be traced by `torch.compile`."""
    if torch.compiler.is_compiling():
        return tensor.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(tensor.device) == (9, 0)
    return target_of(tensor).sm == 90


def _run(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    if boxed := [argument for argument in args if isinstance(argument, BoxedDescriptor)]:
        # Triton's launcher encodes each descriptor from this record. Boxes follow from the kernel's constants.
        records = kernel.run(*args, grid=grid, warmup=True, **constants).metadata.tensordesc_meta
        for record, descriptor in zip(records, boxed, strict=True):
            record.update(block_size=descriptor.box, swizzle=_SWIZZLE_128_BYTES if descriptor.swizzled else 0)
    return kernel.run(*args, grid=grid, warmup=False, **constants)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, a tensor."""
    if 0 in grid:
        return
    if recorder := _recording.get():
        recorder[1].append(Launch(kernel, grid, args, constants))
    elif _INTERPRETED:
        # The interpreter computes with NumPy, which warns of the overflows and NaNs that are meant here.
        with np.errstate(all="ignore"):
            kernel[grid](*args, **constants)
    elif args[0].get_device() == torch.cuda.current_device():
        compiled = _run(kernel, grid, args, constants)
        if trace := _tracing.get():
            trace.launches.append((Launch(kernel, grid, args, constants), compiled))
    else:
        with torch.cuda.device(args[0].get_device()):
            _run(kernel, grid, args, constants)


def scratch(like: torch.Tensor, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Memory that only launches touch, and that holds anything at first."""
    memory = like.new_empty(size, dtype=dtype)
    if trace := _tracing.get():
        trace.scratch.append(memory)
    return memory


def operation(*writes: str) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Make a function that fills the tensors named in `writes` opaque to `torch.compile`.

    Eager calls skip the dispatcher, which costs more than the launch.
    """

    def register(function: Callable[_P, None]) -> Callable[_P, None]:
        opaque = torch.library.custom_op(f"mxgpu::{function.__name__.lstrip('_')}", function, mutates_args=writes)

        def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
            if torch.compiler.is_compiling():
                opaque(*args, **kwargs)
            else:
                function(*args, **kwargs)

        return call

    return register


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
