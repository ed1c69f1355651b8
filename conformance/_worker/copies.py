"""A call on so many copies of its rows that a tensor has over 2^31 elements. Scripts include this file."""

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_MOST_SECONDS = 4.0
_PIECES = 16


class TooLargeError(Exception):
    """The call cannot be made here."""


def in_copies(
    function: Callable[..., Any], growth: Mapping[int | str, int | None], elements: int = 2**31 + 2**27
) -> Callable[..., list[Any]]:
    """Returns the last copy of the result that differs from the plain call's, or else the first copy.

    `growth` has, by position or keyword, the axis along which an argument is repeated, or None if it is multiplied.
    """

    def grown(key: int | str, value: Any, copies: int) -> Any:
        if key not in growth:
            return value
        return value * copies if (axis := growth[key]) is None else _repeated(value, axis, copies)

    def enlarged(*args: Any, **kwargs: Any) -> list[Any]:
        def call(copies: int) -> list[Any]:
            keywords = {key: grown(key, value, copies) for key, value in kwargs.items()}
            result = function(*(grown(*pair, copies) for pair in enumerate(args)), **keywords)
            return list(result) if isinstance(result, tuple | list) else [result]

        def seconds(copies: int) -> float:
            started = time.monotonic()
            call(copies)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            return time.monotonic() - started

        once = [part.clone() if torch.is_tensor(part) else part for part in call(1)]
        twice = call(2)
        axes = {index: _axis(*pair) for index, pair in enumerate(zip(once, twice, strict=True)) if _has_grown(*pair)}
        repeated = [args[key] if isinstance(key, int) else kwargs[key] for key in growth if growth[key] is not None]
        copies = elements // max(tensor.numel() for tensor in (*repeated, *(once[index] for index in axes))) + 1
        for fewer in (copies // 256 + 1, copies // 16 + 1):
            # The first of two calls may compile.
            if all(16 * seconds(fewer) > _MOST_SECONDS for _ in range(2)):
                raise TooLargeError("it would take too long")
        with _most_of_the_memory() if repeated[0].is_cuda else contextlib.nullcontext():
            return _telling_copy(once, call(copies), axes, copies)

    return enlarged


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, because torch can neither copy nor compare every one-byte type."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _repeated(tensor: torch.Tensor, axis: int, copies: int) -> torch.Tensor:
    return _bits(tensor).repeat([copies if each == axis else 1 for each in range(tensor.ndim)]).view(tensor.dtype)


def _has_grown(once: Any, twice: Any) -> bool:
    return torch.is_tensor(once) and once.shape != twice.shape


def _axis(once: torch.Tensor, twice: torch.Tensor) -> int:
    for axis in range(once.ndim):
        if torch.equal(_bits(_repeated(once, axis, 2)), _bits(twice)):
            return axis
    raise TooLargeError("its result does not repeat with its rows")


def _telling_copy(once: list[Any], results: list[Any], axes: Mapping[int, int], copies: int) -> list[Any]:
    stacks = {index: results[index].unflatten(axis, (copies, -1)).movedim(axis, 0) for index, axis in axes.items()}
    differing = [0]
    for index, stack in stacks.items():
        pieces = _bits(stack).split(copies // _PIECES + 1)
        differs = torch.cat([(piece != _bits(once[index])).flatten(1).any(1) for piece in pieces])
        differing += differs.nonzero()[-1:, 0].tolist()
    return [stacks[index][max(differing)].clone() if index in axes else part for index, part in enumerate(results)]


@contextlib.contextmanager
def _most_of_the_memory() -> Iterator[None]:
    """Workers take turns, and leave room for each other's ordinary calls."""
    with open(torch.__file__) as turn:
        deadline = time.monotonic() + _MOST_SECONDS
        while not _is_locked(turn.fileno()):
            if time.monotonic() > deadline:
                raise TooLargeError("other workers hold the GPU's memory")
            time.sleep(0.01)
        free, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(max(free / total - 0.25, 0.0))
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise TooLargeError("too little of the GPU's memory is free") from error
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
