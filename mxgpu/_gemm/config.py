"""`GemmConfig`: everything that can be chosen about a launch, and the order of summation that follows from it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mxgpu._launch import Target, ceil_div
from mxgpu._layouts import FOLDED
from mxref.formats import Format, get_format

HOPPER_SHARED_BYTES = 232448
LINE = 128  # bytes of shared memory: a row of one chunk of the activations, or a stage's barriers
TRANSPOSE_BYTES = 4096  # the most shared memory that a Hopper warpgroup takes to move its sums
_HANDOVER = 512  # elements of K that take as long to sum as a program takes to hand over its tails
# The one Hopper kernel has a name for each kind of weights that it reads.
HOPPER_WEIGHTS = {
    "hopper_mxfp4": "mxfp4",
    "hopper_nvfp4": "nvfp4",
    "hopper_mxfp8": "mxfp8_e4m3",
    "hopper_fp8": FOLDED,
    "hopper_bf16": "bf16",
}
_CHOICES: dict[str, Sequence[object]] = {
    "kernel": ("portable", *HOPPER_WEIGHTS),
    "block_m": range(8, 257, 8),
    # With fewer than 64 columns or 4 warps Triton leaves wgmma, and sums in an order of its own.
    "block_n": (64, 128, 256, 512),
    "block_k": (32, 64, 128, 256, 512, 1024),
    "warps": (4, 8, 16),
    "stages": range(1, 17),
    "split": range(1, 33),
    "cluster": (1, 2),
    "descriptors": (None, "host", "device"),
    "tails": range(1, 5),
}


@dataclass(frozen=True)
class GemmConfig:
    """One way to run a product. `gemm_configs` lists those that the library selects from.

    Each output is summed along K in ascending order. With `split`, K is cut into that many slices of whole `block_k`,
    whose sums are then added in ascending order in float32. Slices that share a program are added together first.
    With `tails`, the second of two slices is so much shorter that one program sums it for that many tiles.
    """

    kernel: str = "portable"
    block_m: int = 64
    block_n: int = 64
    block_k: int = 64
    warps: int = 4
    stages: int = 3
    split: int = 1
    cluster: int = 1
    descriptors: str | None = None
    tails: int = 1

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = "one of " + ", ".join(map(repr, choices))
                expected = _span(choices) if isinstance(choices, range) else listed
                raise ValueError(f"{name}: expected {expected}; got {getattr(self, name)!r}")
        if self.tails > 1 and (self.kernel == "portable" or self.split != 2 or is_deep(self)):
            raise ValueError(
                f"tails: expected 1, but for a Hopper tile of 128 columns or more with split=2; got {self}"
            )
        if self.kernel != "portable":
            _check_hopper(self)
        elif self.block_m < 16 or self.block_m.bit_count() > 1:
            raise ValueError(f"block_m: expected a power of two from 16 for the portable kernel; got {self.block_m}")

    def __str__(self) -> str:
        extras = [f" split={self.split}"] * (self.split > 1) + [f" cluster={self.cluster}"] * (self.cluster > 1)
        extras += [f" descriptors={self.descriptors}"] * (self.descriptors is not None)
        extras += [f" tails={self.tails}"] * (self.tails > 1)
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{self.kernel} {tile} warps={self.warps} stages={self.stages}{''.join(extras)}"


def _span(choices: range) -> str:
    return f"{choices.start} to {choices[-1]}" + f" in steps of {choices.step}" * (choices.step > 1)


def to_text(config: GemmConfig | None) -> str | None:
    """An operation's arguments cannot be records, so a configuration crosses into one as text."""
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config: expected a GemmConfig or None; got {type(config).__name__}")
    return None if config is None else " ".join([str(getattr(config, name)) for name in _CHOICES])


@functools.cache
def from_text(text: str) -> GemmConfig:
    kernel, *sizes, descriptors, tails = text.split()
    block_m, block_n, block_k, warps, stages, split, cluster = map(int, sizes)
    made_by = None if descriptors == "None" else descriptors
    return GemmConfig(kernel, block_m, block_n, block_k, warps, stages, split, cluster, made_by, int(tails))


def is_deep(config: GemmConfig) -> bool:
    """Whether a Hopper program's warpgroups share 64 columns and split K, rather than split the columns."""
    return config.kernel != "portable" and config.block_n == 64


def slices_per_program(config: GemmConfig) -> int:
    return config.warps // 4 if is_deep(config) else 1


def halves(config: GemmConfig) -> int:
    """How many bands of 16 columns each warp of a Hopper program has."""
    return 1 if is_deep(config) else config.block_n // (16 * config.warps)


def weight_format(config: GemmConfig) -> Format:
    return get_format("mxfp4" if config.kernel == "hopper_fp8" else HOPPER_WEIGHTS[config.kernel])


@functools.cache
def weight_bits(config: GemmConfig) -> float:
    """What a Hopper kernel reads for one weight, with its share of a scale."""
    if config.kernel == "hopper_bf16":
        return 16
    return weight_format(config).element.bits + 8 / weight_format(config).block_size


def chunk_length(config: GemmConfig) -> int:
    """The elements of K in a line of activations, which a Hopper kernel decodes and multiplies at a time."""
    return 128 if config.kernel == "hopper_fp8" else 64


@functools.cache
def stage_bytes(config: GemmConfig) -> int:
    """What one stage of a Hopper kernel's ring holds."""
    activations = config.block_m * config.block_k // chunk_length(config) * LINE
    return slices_per_program(config) * (activations + int(config.block_n * config.block_k * weight_bits(config) / 8))


def scratch_bytes(config: GemmConfig) -> int:
    """The shared memory in which a Hopper program adds its warpgroups' sums, and transposes them."""
    return config.warps // 4 * TRANSPOSE_BYTES + 256


def usable_stages(config: GemmConfig, programs: int = 1) -> int:
    """Those that leave room to finish a tile in, when that many programs share a multiprocessor."""
    room = (HOPPER_SHARED_BYTES - 1024 * (programs - 1)) // programs - scratch_bytes(config)
    return min(config.stages, room // (stage_bytes(config) + LINE))


@functools.cache
def programs_per_processor(config: GemmConfig) -> int:
    """Two small Hopper programs share a multiprocessor, so that each hides the other's waits."""
    small = config.warps == 8 and config.block_m * halves(config) <= 96
    return 2 if small and usable_stages(config, 2) == config.stages else 1


def _check_hopper(config: GemmConfig) -> None:
    deepest = {"hopper_bf16": 64, "hopper_mxfp8": 256}.get(config.kernel, 512)
    fits = config.stages * stage_bytes(config) + TRANSPOSE_BYTES <= HOPPER_SHARED_BYTES
    rules = [
        (config.warps in (8, 16), "warps to be 8 or 16"),
        (halves(config) in (1, 2), "block_n to be 64, or to give 64 or 128 columns to every four warps"),
        (halves(config) * config.block_m <= (352 if config.warps == 8 else 128), "sums that fit the registers"),
        (chunk_length(config) <= config.block_k <= deepest, f"block_k from {chunk_length(config)} to {deepest}"),
        (config.split % slices_per_program(config) == 0, "split to be a multiple of warps / 4 when block_n is 64"),
        (config.stages > 1, "at least 2 stages"),
        (fits and usable_stages(config) > 1, "stages that fit the shared memory"),
        (config.cluster == 1 and config.descriptors != "device", "no cluster, and descriptors made by the host"),
    ]
    for holds, expected in rules:
        if not holds:
            raise ValueError(f"config: {config.kernel} needs {expected}; got {config}")


def slice_length(config: GemmConfig, k: int) -> int:
    if config.tails > 1:
        return ceil_div(config.tails * k + _HANDOVER, config.block_k * (config.tails + 1)) * config.block_k
    return ceil_div(k, config.block_k * config.split) * config.block_k


def accumulator_of(config: GemmConfig, arithmetic: str, k: int, target: Target) -> str:
    """The model as `mxref` names it."""
    if arithmetic == "int8":
        return "exact"
    if config.kernel == "hopper_fp8":
        model = "hopper_fp8,fp4=widened"
    elif target.sm or arithmetic in ("half", "fp8"):
        # Blackwell's fp16 and tf32 sums have no model of their own, and Hopper's bound them.
        family = "ampere" if 0 < target.sm < 90 else "hopper"
        model = {
            "bf16": f"{family}_16bit,operands=bf16",
            "fp16": f"{family}_16bit,operands=fp16",
            "tf32": f"{family}_tf32,operands=tf32",
            "half": f"{family}_fp16",
            "fp8": "ada_fp8" if target.sm == 89 else f"hopper_fp8,promote={config.block_k}",
        }[arithmetic]
    else:
        model = f"float32,operands={arithmetic}"
    length, together = slice_length(config, k), slices_per_program(config)
    if config.split == 1 or k == 0:
        return model
    if 1 < together < config.split:
        return f"{model},promote={length},split={together * length}"
    return f"{model},split={length}"
