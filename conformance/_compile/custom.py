"""`compile_kernel`: the checks of `mxcheck compile` for anybody's Triton kernel."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from conformance._compile.chips import get_chips
from conformance._compile.client import Batch
from conformance._compile.records import Demands, Job
from conformance._core.results import Compilation

_WIDTHS = (8, 16, 32, 64, 128)


def compile_kernel(
    kernel: Any,
    /,
    *args: Any,
    targets: str | Iterable[str] | None = None,
    load_bits: int = 128,
    store_bits: int = 128,
    matrix: bool | None = None,
    **constants: Any,
) -> list[Compilation]:
    """Compile a Triton or Gluon kernel for GPUs that need not be here, and check the code. Nothing is run.

    Args:
        kernel: A `@triton.jit` function. Under `@triton.autotune`, every configuration is compiled.
        args: What `kernel[grid](...)` would take. Tensors may be on any device, `meta` included.
        targets: Some of sm80, sm89, sm90, sm100, sm120, gfx942 and gfx950. The default is all.
        load_bits: The least width of global loads. 8 accepts any.
        store_bits: The same for stores.
        matrix: Whether the kernel must use matrix instructions. By default it must if it has a `tl.dot`.
        constants: The launch's keywords, `num_warps` among them.

    Returns:
        One record for each configuration and target, whose `status` is "ok", "fail" or "unsupported".
    """
    from conformance._compile import shipping

    for keyword, bits in (("load_bits", load_bits), ("store_bits", store_bits)):
        if type(bits) is not int or bits not in _WIDTHS:
            raise ValueError(f"{keyword}: expected one of {', '.join(map(str, _WIDTHS))}, got {bits!r}")
    if matrix is not None and not isinstance(matrix, bool):
        raise TypeError(f"matrix: expected True, False or None, got {type(matrix).__name__}")
    names, demands = [chip.name for chip in get_chips(targets)], Demands(load_bits, store_bits, matrix)
    launches = []
    for function, keywords in _configurations(kernel, args, constants):
        if not shipping.is_kernel(function):
            raise TypeError(f"kernel: expected a @triton.jit function, got {function!r}")
        launches.append((function, args, keywords, _label(function, args, keywords)))
    batch = Batch(__name__, {"launches": shipping.pack(launches), "targets": names, "demands": vars(demands)})
    batch.run()
    return batch.results


def plan(launches: Any, targets: list[str], demands: dict[str, Any]) -> list[Job]:
    """The other end of `compile_kernel`, in the compiling process."""
    from conformance._compile import shipping

    return [
        Job(kernel, args, keywords, config, chip, Demands(**demands))
        for kernel, args, keywords, config in shipping.unpack(launches)
        for chip in get_chips(targets)
    ]


def _label(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    """The constants and options of a launch, after checking that its arguments fit the kernel."""
    signature = inspect.signature(kernel.fn)
    options = {name: value for name, value in keywords.items() if name not in signature.parameters}
    try:
        given = signature.bind(*args, **{name: keywords[name] for name in keywords.keys() - options.keys()}).arguments
    except TypeError as error:
        raise TypeError(f"{kernel.fn.__name__}: {error}") from None
    constants = {name: given[name] for name in given if "constexpr" in str(signature.parameters[name].annotation)}
    return ", ".join(
        f"{name}={value.fn.__name__ if hasattr(value, 'fn') else value}"
        for name, value in (constants | options).items()
    )


def _configurations(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The plain kernel inside any `autotune` and `heuristics`, with each set of keywords they can give it."""
    from triton.runtime import Autotuner, Heuristics

    if isinstance(kernel, Autotuner):
        for config in kernel.configs:
            yield from _configurations(kernel.fn, args, constants | config.all_kwargs())
    elif isinstance(kernel, Heuristics):
        constants = dict(constants)
        for name, rule in kernel.values.items():
            constants[name] = rule(dict(zip(kernel.arg_names, args, strict=False)) | constants)
        yield from _configurations(kernel.fn, args, constants)
    else:
        yield kernel, constants
