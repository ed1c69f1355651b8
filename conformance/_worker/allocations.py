"""Poison in the memory that a subject allocates, so that what it fails to write, or writes outside, shows."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from conformance._core.case import NAN_POISON, Poison
from conformance._worker.geometry import guard_bytes

_UNWRITTEN = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_WRITTEN = {
    *(torch.zeros, torch.zeros_like, torch.Tensor.new_zeros, torch.ones, torch.ones_like, torch.Tensor.new_ones),
    *(torch.full, torch.full_like, torch.Tensor.new_full),
}
_FACTORIES = frozenset(_UNWRITTEN | _WRITTEN)
# What a wrapper prepares a kernel's other arguments with. Some return the tensor that they were given.
_COPIES = {
    *(torch.tensor, torch.Tensor.new_tensor, torch.scalar_tensor, torch.arange, torch.cat, torch.stack),
    *(torch.clone, torch.Tensor.clone, torch.Tensor.contiguous, torch.Tensor.repeat, torch.nn.functional.pad),
    *(torch.Tensor.to, torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16),
}
_MOST_BYTES = 2**27
_MOST_TENSORS = 32
# A subject that is written in torch makes very many, and they must not crowd out its outputs.
_MOST_COPIES = 6

_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)


class GuardedAllocations(TorchFunctionMode):
    """Moves each tensor that the subject makes with `torch.empty` and its kin between guard zones."""

    def __init__(self, device: str, poison: Poison) -> None:
        super().__init__()
        self._device_type = torch.device(device).type
        self._fill = poison.fill
        # Unlike the operands' guard, or a copy that runs past both ends would store what was already there.
        self._guard = poison.guard if poison.guard == NAN_POISON.guard else poison.guard ^ 1
        self._zones: list[tuple[str, torch.Tensor]] = []
        self._bytes = self._copies = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or "out" in (kwargs or {}):
            return result
        if func in _FACTORIES:
            self._move(result, keep=func in _WRITTEN)
        elif func in _COPIES and self._copies < _MOST_COPIES and _is_small_copy(result, args):
            self._copies += 1
            self._move(result, keep=True)
        return result

    def _move(self, tensor: torch.Tensor, keep: bool) -> None:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.requires_grad
        if not plain or tensor.device.type != self._device_type or not tensor.numel():
            return
        size = tensor.untyped_storage().nbytes()
        if self._bytes + size > _MOST_BYTES or len(self._zones) >= _MOST_TENSORS + self._copies:
            return
        self._bytes += size
        guard = guard_bytes(tensor.shape[-1] * tensor.element_size() if tensor.ndim else 0)
        buffer = torch.full((size + 2 * guard,), self._guard, dtype=torch.uint8, device=tensor.device)
        storage = buffer.untyped_storage()[guard : guard + size]
        if keep:
            storage.copy_(tensor.untyped_storage())
        else:
            buffer[guard : guard + size] = self._fill
        tensor.set_(storage, 0, tensor.shape, tensor.stride())
        name = f"its {str(tensor.dtype).removeprefix('torch.')} tensor of shape {tuple(tensor.shape)}"
        self._zones.append((name, buffer.as_strided((2, guard), (guard + size, 1))))

    def overrun(self) -> list[str]:
        return [name for name, zones in self._zones if (zones.cpu().numpy() != self._guard).any()]


def _is_small_copy(result: object, args: tuple[Any, ...]) -> bool:
    is_plain = type(result) is torch.Tensor and result.layout == torch.strided
    return is_plain and all(result is not arg for arg in args) and cast(torch.Tensor, result).nbytes <= 2**20


@contextlib.contextmanager
def poisoned_allocator(device: str, fill: int) -> Iterator[None]:
    """Poison what is allocated in ways that `GuardedAllocations` cannot see, as by an extension in C++."""
    if device != "cpu":
        _poison_cuda_cache(device, fill)
    if device != "cpu" or _mallopt is None:
        yield
        return
    # glibc fills new blocks with the complement of the low byte. The ninth bit keeps the setting from being 0, "off".
    _mallopt(_M_PERTURB, 0x100 | (fill ^ 0xFF))
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


def _poison_cuda_cache(device: str, fill: int) -> None:
    if torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > 4 * _MOST_BYTES:
        torch.cuda.empty_cache()
    # Make sure that both of the allocator's pools have free blocks, for the call to be served from.
    spare = [torch.full((size,), fill, dtype=torch.uint8, device=device) for size in (2**20, 2**20, 2**24)]
    if torch.cuda.get_allocator_backend() != "native":
        return
    free = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == torch.cuda.current_device()
        for block in segment["blocks"]
        if block["state"] == "inactive" and block["size"] <= _MOST_BYTES
        if segment["segment_type"] == "large" or block["size"] <= 2**20
    ]
    # A free block of the small pool that is over 1 MiB can only be had in pieces.
    free += [2**20] * 4
    spare += [torch.full((size,), fill, dtype=torch.uint8, device=device) for size in sorted(free, reverse=True)]
