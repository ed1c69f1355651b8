"""Compiles one job with Triton, specialised as its launch would be, and judges the code."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import fields, replace
from typing import Any

import triton
from triton.backends.amd.compiler import HIPOptions
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.cache import triton_key
from triton.runtime.jit import create_function_from_signature

from conformance._compile import assembly
from conformance._compile.chips import Chip
from conformance._compile.records import Job
from conformance._core.results import Compilation

_TENSOR_MEMORY_COLUMNS = 512
_REGISTERS_PER_PROGRAM = 65536
_THREADS_PER_PROGRAM = 1024
_OPTIONS = {"cuda": {each.name for each in fields(CUDAOptions)}, "hip": {each.name for each in fields(HIPOptions)}}
_HAS_DOT = re.compile(r"\btt\.dot|\bttng\.(?:warp_group_dot|tc_gen5_mma)")
_MISSING_FEATURE = re.compile(r"not supported in this architecture|only supported on|requires .*(?:sm_?\d+|SM\d+)")


class _AbsentDriver:
    """Answers `tl.target_info`, which asks the driver and not the compiler what the target is."""

    def __init__(self, target: GPUTarget) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        return self._target


def _target(chip: Chip) -> GPUTarget:
    return GPUTarget(chip.backend, chip.arch, chip.warp_size)


def _keywords(job: Job) -> dict[str, Any]:
    """The launch's keywords, less the options that only the other vendor's compiler has."""
    foreign = _OPTIONS["hip" if job.chip.backend == "cuda" else "cuda"] - _OPTIONS[job.chip.backend]
    foreign -= set(job.kernel.arg_names)
    return {name: value for name, value in job.constants.items() if job.selected or name not in foreign}


def _bind(job: Job) -> tuple[Any, Any, Any, Any]:
    backend = make_backend(_target(job.chip))
    binder = create_function_from_signature(job.kernel.signature, job.kernel.params, backend)
    return backend, *binder(*job.args, **_keywords(job))


def identity(job: Job) -> str:
    """Equal for jobs that compile to the same code and ask the same of it."""
    _, _, specialisation, options = _bind(job)
    return repr((job.kernel, job.chip.name, specialisation, options, job.demands))


def warm_up(job: Job) -> None:
    """Do before forking what Triton does once in a process: it hashes its own files, the kernel and the assembler."""
    triton_key()
    # The build meets any error again, and reports it.
    with contextlib.suppress(Exception):
        make_backend(_target(job.chip)).hash()
        _ = job.kernel.cache_key


def build(job: Job) -> Compilation:
    """Call this in a process of its own: it replaces Triton's driver, and the compiler may abort."""
    outcome = Compilation(job.name, job.config, job.chip.name, "ok", shared_limit=job.chip.shared_limit)
    try:
        compiled = _compile(job)
    except Exception as error:
        reason = _explain(error)
        unsupported = not job.selected and _MISSING_FEATURE.search(reason)
        return replace(outcome, status="unsupported" if unsupported else "fail", reason=reason)
    code = compiled.asm["ptx" if job.chip.backend == "cuda" else "amdgcn"]
    registers, spills = _nvidia_resources(compiled.asm["cubin"]) if job.chip.backend == "cuda" else _amd_resources(code)
    accesses = assembly.accesses(code)
    tiles, threads = assembly.tile_bytes(compiled.asm["source"]), compiled.metadata.num_warps * job.chip.warp_size
    load = assembly.narrowest([access for access in accesses if not access.is_store], tiles, threads)
    store = assembly.narrowest([access for access in accesses if access.is_store], tiles, threads)
    outcome = replace(
        outcome,
        registers=registers,
        spills=spills,
        shared=compiled.metadata.shared,
        load_bits=load.bits if load else None,
        store_bits=store.bits if store else None,
        matrix=assembly.matrix_instruction(code),
    )
    faults = [
        *_wrong_width("loads", load, job.demands.load_bits, job.demands.load_alignment),
        *_wrong_width("stores", store, job.demands.store_bits, job.demands.store_alignment),
        *_too_large(compiled.metadata, registers, job.chip),
    ]
    needs_matrix = _HAS_DOT.search(compiled.asm["source"]) if job.demands.matrix is None else job.demands.matrix
    if needs_matrix and outcome.matrix is None:
        faults.append("it multiplies matrices without a matrix instruction")
    return replace(outcome, status="fail", reason="; ".join(faults)) if faults else outcome


def _compile(job: Job) -> Any:
    target = _target(job.chip)
    triton.runtime.driver.set_active(_AbsentDriver(target))
    triton.knobs.compilation.disable_line_info = False
    backend, *bound = _bind(job)
    options, *parts = job.kernel._pack_args(backend, _keywords(job), *bound)
    source = (GluonASTSource if job.kernel.is_gluon() else ASTSource)(job.kernel, *parts)
    return triton.compile(source, target=target, options=options.__dict__)


def _explain(error: BaseException) -> str:
    """The innermost cause, since Triton wraps it once for each device function on the way."""
    line = ""
    while True:
        if getattr(error, "src", None) and hasattr(node := getattr(error, "node", None), "lineno"):
            line = f" (at `{error.src.splitlines()[node.lineno - 1].strip()}`)"  # type: ignore[attr-defined, union-attr]
        if error.__cause__ is None:
            message = getattr(error, "error_message", None) or str(error)
            return f"does not compile: {type(error).__name__}: {' '.join(message.split())[:600]}{line}"
        error = error.__cause__


def _wrong_width(kind: str, access: assembly.Access | None, wanted: int, alignment: int | None) -> list[str]:
    if access is None:
        return []
    found, source = f"global {kind} are {access.bits} bits wide", f" ({access.source})" * bool(access.source)
    if alignment is not None and access.bits > alignment:
        return [f"{found}, but the operand is aligned to only {alignment}{source}"]
    return [f"{found}, not {wanted}{source}"] if access.bits < wanted else []


def _too_large(metadata: Any, registers: int, chip: Chip) -> list[str]:
    threads = metadata.num_warps * chip.warp_size
    needs = [
        (metadata.shared, chip.shared_limit, "bytes of shared memory"),
        (getattr(metadata, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
        (threads, _THREADS_PER_PROGRAM, "threads in a program"),
        (threads * registers * (chip.backend == "cuda"), _REGISTERS_PER_PROGRAM, "registers in a program"),
    ]
    return [f"needs {need:,} {what}, and {chip.name} has {limit:,}" for need, limit, what in needs if need > limit]


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern + r"\s*(\d+)", text)
    if found is None:
        raise ValueError(f"the compiler's output does not state {pattern}")
    return int(found[1])


def _nvidia_resources(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return _number("REG:", usage), _number("STACK:", usage) + _number("LOCAL:", usage)


def _amd_resources(code: str) -> tuple[int, int]:
    return _number(r"\.vgpr_count:", code), _number(r"\.private_segment_fixed_size:", code)
