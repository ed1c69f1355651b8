"""Finds mxgpu's kernels by recording what its calls would launch on each chip, so that no list of them goes stale."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from conformance._compile import calls
from conformance._compile.building import identity
from conformance._compile.chips import Chip, get_chips
from conformance._compile.records import Compilation, Demands, Job
from mxgpu._launch import Launch, Target, recording

_FAMILIES = (calls.casts, calls.swizzles, calls.device_functions)


def plan(targets: list[str], everything: bool, words: Sequence[str], shard: Sequence[int]) -> list[Job | Compilation]:
    """A job for each distinct launch, and a reason wherever a call or a kernel has no build for a chip."""
    chips = get_chips(targets)
    planned: dict[str, Job | Compilation] = {}
    for call in (call for family in _FAMILIES for call in family()):
        if (everything or call.in_default_set) and all(word.lower() in call.label.lower() for word in words):
            for entry in _entries(call, chips):
                planned.setdefault(identity(entry) if isinstance(entry, Job) else repr(entry), entry)
    built = {(entry.name, entry.chip.name) for entry in planned.values() if isinstance(entry, Job)}
    index, count = shard
    return [
        entry
        for entry in planned.values()
        if isinstance(entry, Job) or entry.config or (entry.kernel, entry.target) not in built
    ][index - 1 :: count]


def _entries(call: calls.Call, chips: Sequence[Chip]) -> Iterator[Job | Compilation]:
    jobs: dict[Chip, list[Job]] = {}
    refusals = []
    for chip in chips:
        try:
            jobs[chip] = _jobs(call, chip)
        except NotImplementedError as error:
            refusals.append(Compilation("", call.label, chip.name, "unsupported", str(error)))
        except Exception as error:
            refusals.append(Compilation("", call.label, chip.name, "fail", f"{type(error).__name__}: {error}"))
    names = list(dict.fromkeys(job.name for own in jobs.values() for job in own))
    verb = call.label.split()[0]
    for chip, own in jobs.items():
        yield from own
        chosen = dict.fromkeys(job.name for job in own)
        for name in names:
            if name not in chosen:
                reason = f"mxgpu does not use it on {chip.name}, where {verb} runs {', '.join(chosen)}"
                yield Compilation(name, "", chip.name, "unsupported", reason)
    for refusal in refusals:
        yield replace(refusal, kernel=names[-1] if names else verb)


def _jobs(call: calls.Call, chip: Chip) -> list[Job]:
    with recording(Target(chip.backend, chip.arch, chip.processors)) as launches:
        run = call.prepare()
        launches.clear()
        run()
    if not launches:
        raise RuntimeError("the call launched no kernel")
    return [
        Job(launch.kernel, launch.args, launch.constants, call.label, chip, _demands(call, launch), selected=True)
        for launch in launches
    ]


def _demands(call: calls.Call, launch: Launch) -> Demands:
    tensors = [argument for argument in launch.args if isinstance(argument, torch.Tensor)]
    if tensors and all(tensor.numel() == 1 for tensor in tensors):
        return Demands(8, 8)
    return call.demands
