"""`GemmConfig`: everything that can be chosen about a launch, and the order of summation that follows from it."""

import functools
from dataclasses import dataclass

from mxgpu._launch import Target, ceil_div

HOPPER_SHARED_BYTES = 232448
TRANSPOSE_BYTES = 4096  # the most shared memory that a Hopper warpgroup takes to store its sums
_CHOICES: dict[str, tuple[object, ...]] = {
    "kernel": ("portable", "hopper_mxfp4", "hopper_bf16"),
    "block_m": (8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256),
    # With fewer than 64 columns or 4 warps Triton leaves wgmma, and sums in an order of its own.
    "block_n": (64, 128, 256, 512),
    "block_k": (32, 64, 128, 256, 512, 1024),
    "warps": (4, 8, 16),
    "stages": tuple(range(1, 17)),
    "split": tuple(range(1, 33)),
    "cluster": (1, 2),
    "descriptors": (None, "host", "device"),
}


@dataclass(frozen=True)
class GemmConfig:
    """One way to run a product. `gemm_configs` lists those that the library selects from.

    Each output is summed along K in ascending order. With `split`, K is cut into that many slices of whole `block_k`,
    whose sums are then added in ascending order in float32.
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

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                expected = f"1 to {choices[-1]}" if len(choices) > 12 else "one of " + ", ".join(map(repr, choices))
                raise ValueError(f"{name}: expected {expected}; got {getattr(self, name)!r}")
        if pieces(self)[1] and (self.kernel != "hopper_mxfp4" or self.block_n == 64):
            raise ValueError(f"block_m: expected a power of two for this kernel and block_n; got {self.block_m}")
        if self.kernel != "portable":
            _check_hopper(self)
        elif self.block_m < 16:
            raise ValueError(f"block_m: expected at least 16 for the portable kernel; got {self.block_m}")

    def __str__(self) -> str:
        extras = [f" split={self.split}"] * (self.split > 1) + [f" cluster={self.cluster}"] * (self.cluster > 1)
        extras += [f" descriptors={self.descriptors}"] * (self.descriptors is not None)
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{self.kernel} {tile} warps={self.warps} stages={self.stages}{''.join(extras)}"


def to_text(config: GemmConfig | None) -> str | None:
    """An operation's arguments cannot be records, so a configuration crosses into one as text."""
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config: expected a GemmConfig or None; got {type(config).__name__}")
    return None if config is None else " ".join([str(getattr(config, name)) for name in _CHOICES])


@functools.cache
def from_text(text: str) -> GemmConfig:
    kernel, *sizes, descriptors = text.split()
    block_m, block_n, block_k, warps, stages, split, cluster = map(int, sizes)
    made_by = None if descriptors == "None" else descriptors
    return GemmConfig(kernel, block_m, block_n, block_k, warps, stages, split, cluster, made_by)


def is_deep(config: GemmConfig) -> bool:
    """Whether a Hopper program's warpgroups share 64 columns and split K, rather than split the columns."""
    return config.kernel != "portable" and config.block_n == 64


def pieces(config: GemmConfig) -> tuple[int, int]:
    """`block_m` as the largest power of two and the rest."""
    upper = 1 << config.block_m.bit_length() - 1
    return upper, config.block_m - upper


def warpgroup_columns(config: GemmConfig) -> int:
    return 64 if is_deep(config) else config.block_n * 4 // config.warps


def stage_bytes(config: GemmConfig) -> int:
    """What one stage of a Hopper kernel's ring holds. A tile of scales always covers 128 columns."""
    warpgroups, columns = config.warps // 4, warpgroup_columns(config)
    activations = 2 * config.block_m * config.block_k * (warpgroups if is_deep(config) else 1)
    per_k = columns // 2 + 128 // 32 if config.kernel == "hopper_mxfp4" else 2 * columns
    return activations + warpgroups * per_k * config.block_k


def shared_bytes(config: GemmConfig) -> int:
    """The ring, the room to finish a tile in, and the barriers."""
    warpgroups = config.warps // 4
    others = (warpgroups - 1) * (64 * config.block_m * 4 if is_deep(config) else TRANSPOSE_BYTES)
    return config.stages * stage_bytes(config) + TRANSPOSE_BYTES + others + 512


def programs_per_processor(config: GemmConfig) -> int:
    """Two small Hopper programs share a multiprocessor, which divides the work more evenly than one twice as wide."""
    small = config.warps == 8 and config.block_m * warpgroup_columns(config) <= 4096
    return 2 if small and 2 * shared_bytes(config) + 1024 <= HOPPER_SHARED_BYTES else 1


def _check_hopper(config: GemmConfig) -> None:
    warpgroups, columns = config.warps // 4, warpgroup_columns(config)
    rules = [
        (warpgroups in (2, 4), "warps to be 8 or 16"),
        (columns in (64, 128), "block_n to be 64, or to give 64 or 128 columns to every four warps"),
        (warpgroups * columns * config.block_m <= (32768 if warpgroups == 2 else 16384), "sums that fit the registers"),
        (config.block_k == 64 or config.kernel == "hopper_mxfp4", "block_k to be 64"),
        (64 <= config.block_k <= 512, "block_k from 64 to 512"),
        (not is_deep(config) or config.split == warpgroups, "split to be warps / 4 when block_n is 64"),
        (config.stages > 1, "at least 2 stages"),
        (shared_bytes(config) <= HOPPER_SHARED_BYTES, "stages that fit the shared memory"),
        (config.cluster == 1 and config.descriptors != "device", "no cluster, and descriptors made by the host"),
    ]
    for holds, expected in rules:
        if not holds:
            raise ValueError(f"config: {config.kernel} needs {expected}; got {config}")


def slice_length(config: GemmConfig, k: int) -> int:
    return ceil_div(k, config.block_k * config.split) * config.block_k


def accumulator_of(config: GemmConfig, arithmetic: str, k: int, target: Target) -> str:
    """The model as `mxref` names it."""
    if arithmetic == "int8":
        return "exact"
    if target.sm or arithmetic in ("half", "fp8"):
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
    return model if config.split == 1 or k == 0 else f"{model},split={slice_length(config, k)}"
