"""Finds mxgpu's kernels by recording what its calls would launch on each chip, so that no list of them goes stale."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import torch

import mxref
from conformance._compile.building import identity
from conformance._compile.chips import Chip, get_chips
from conformance._compile.records import Demands, Job
from conformance._core.results import Compilation
from conformance.adapters import _mxgpu_calls as calls
from conformance.adapters import _mxgpu_gemm_calls as gemm_calls
from mxgpu._cast_kernels import clear_kernel, quantize_kernel
from mxgpu._launch import Launch, Target, recording
from mxgpu._prologues import norm_factors_kernel


def plan(targets: list[str], everything: bool, words: Sequence[str], shard: Sequence[int]) -> list[Job | Compilation]:
    """A job for each distinct launch, and a reason wherever a call or a kernel has no build for a chip."""
    chips = get_chips(targets)
    distinct: dict[str, Job | Compilation] = {}
    for chip in chips:
        for call in _calls(chip, everything):
            if all(word.lower() in call.label.lower() for word in words):
                for entry in _entries(call, chip):
                    distinct.setdefault(identity(entry) if isinstance(entry, Job) else repr(entry), entry)
    planned = list(distinct.values())
    index, count = shard
    return [*planned, *_unused([entry for entry in planned if isinstance(entry, Job)], chips)][index - 1 :: count]


def _target(chip: Chip) -> Target:
    return Target(chip.backend, chip.arch, chip.processors)


def _calls(chip: Chip, everything: bool) -> list[calls.Call]:
    with recording(_target(chip)):
        casts = chain(calls.casts(), calls.fused(), calls.swizzles(), calls.device_functions())
        offered = chain(casts, gemm_calls.gemms(everything))
        return [call for call in offered if everything or call.in_default_set]


def _entries(call: calls.Call, chip: Chip) -> Sequence[Job | Compilation]:
    verb = call.label.split()[0].removeprefix("grouped_")
    try:
        with recording(_target(chip)) as launches:
            run = call.prepare()
            launches.clear()
            run()
    except NotImplementedError as error:
        return [Compilation(verb, call.label, chip.name, "unsupported", str(error))]
    except Exception as error:
        return [Compilation(verb, call.label, chip.name, "fail", f"{type(error).__name__}: {error}")]
    jobs = [
        Job(launch.kernel, launch.args, launch.constants, call.label, chip, _demands(call, launch), selected=True)
        for launch in launches
    ]
    return jobs or [Compilation(verb, call.label, chip.name, "fail", "the call launched no kernel")]


def _demands(call: calls.Call, launch: Launch) -> Demands:
    if "gemm" in launch.kernel.__name__:
        return replace(call.demands, matrix=True)
    if launch.kernel is norm_factors_kernel:
        return replace(call.demands, store_bits=32)
    if launch.kernel is quantize_kernel and _stores_narrowly(launch):
        return replace(call.demands, store_bits=min(call.demands.store_bits, 8 * launch.constants["VALUES_ALIGN"]))
    tensors = [argument for argument in launch.args if isinstance(argument, torch.Tensor)]
    is_minor = launch.kernel is clear_kernel or all(tensor.numel() == 1 for tensor in tensors)
    return Demands(8, 8) if is_minor else call.demands


def _stores_narrowly(launch: Launch) -> bool:
    """These quantizers are faster if a store has only as many bytes as a load has elements."""
    given = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.constants
    if not given["NATIVE"] or given["VALUES_ALIGN"] * given["values"].element_size() != 16:
        return False
    if given["ACROSS"]:
        return given["known_amax"] is None
    is_float32_norm = given["weight"] is not None and given["values"].element_size() == 4
    return is_float32_norm or mxref.get_format(given["FORMAT"]).element.bits == 4


def _unused(jobs: Sequence[Job], chips: Sequence[Chip]) -> Iterator[Compilation]:
    users: dict[str, dict[str, None]] = {}
    for job in jobs:
        users.setdefault(job.name, {})[job.chip.name] = None
    for kernel, names in users.items():
        reason = f"mxgpu selects this kernel only on {', '.join(names)}; elsewhere these calls run without it"
        yield from (
            Compilation(kernel, "", chip.name, "unsupported", reason) for chip in chips if chip.name not in names
        )
