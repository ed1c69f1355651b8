"""What can be known of the Hopper kernel's tiles without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

from mxgpu import GemmConfig
from mxgpu._arguments import ROW_FP8
from mxgpu._gemm.config import (
    HOPPER_SHARED_BYTES,
    HOPPER_WEIGHTS,
    programs_per_processor,
    scratch_bytes,
    slices_per_program,
)
from mxgpu._gemm.hopper_ring import ring_of
from mxgpu._gemm.hopper_table import ranked, tiles_of
from mxgpu._gemm.problem import Problem, expected_tiles, most_tiles
from mxgpu._launch import Target
from mxgpu._layouts import FOLDED

# Released configurations with the least shared memory to spare. The last runs with a stage fewer than it asks for.
CRAMPED = [
    GemmConfig("hopper_nvfp4", 8, 64, 512, 16, 2, split=4),
    GemmConfig("hopper_mxfp8", 16, 64, 256, 16, 2, split=4),
    GemmConfig("hopper_mxfp4", 24, 128, 128, 8, 15),
]


def test_every_ring_leaves_room_and_starts_swizzled_lines_on_their_pattern():
    for config in [*CRAMPED, *(tile for kernel in HOPPER_WEIGHTS for tile in tiles_of(kernel))]:
        ring = ring_of(config)
        assert ring.stages > 1 and scratch_bytes(config) < ring.end <= HOPPER_SHARED_BYTES - scratch_bytes(config)
        assert ring.activations.size % 1024 == ring.weights.start % 1024 == ring.weights.size % 1024 == 0
        assert ring.scales.size % 128 == 0
        assert ring.scales.start + ring.stages * ring.parts * ring.scales.size == ring.controls


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((100, 128, 128, 8), "block_m: expected 8 to 256 in steps of 8; got 100"),
        ((184, 256, 64, 8), "sums that fit the registers"),
        ((136, 256, 64, 16), "sums that fit the registers"),
        ((256, 128, 128, 8, 4), "stages that fit the shared memory"),
    ],
)
def test_a_tile_that_cannot_run_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        GemmConfig("hopper_mxfp4", *fields)


@pytest.mark.parametrize(("m", "n", "k"), [(48, 5120, 25600), (48, 3584, 4096), (32, 7168, 16384), (64, 4096, 14336)])
def test_fp8_programs_that_start_beside_the_quantizer_do_not_leave_multiprocessors_idle(m, n, k):
    """Programs that can share a multiprocessor would pair up on those that the quantizer leaves free."""
    config = ranked("hopper_fp8", Problem(ROW_FP8, FOLDED, True, "fp8", "dense", 1, m, n, k, Target("cuda", 90)))[0]
    programs = most_tiles(config, m, n, 1) * config.split // slices_per_program(config)
    assert programs_per_processor(config) == 1 or not 132 - m < programs <= 132


@pytest.mark.parametrize("groups", [8, 16, 128])
@pytest.mark.parametrize("m", [1, 8, 64, 256, 1024, 16384])
def test_the_expected_tiles_are_those_of_random_routings(m, groups):
    config = GemmConfig("hopper_mxfp4", 16, 128, 128, 8)
    problem = Problem("bf16", "mxfp4", True, "bf16", "offsets", groups, m, 128, 4096, Target("cuda", 90))
    tiles = np.ceil(np.random.default_rng(0).multinomial(m, [1 / groups] * groups, 4000) / 16).sum(axis=1)
    assert expected_tiles(config, problem) == pytest.approx(tiles.mean(), rel=0.03)


ASSEMBLE = """
import subprocess, sys, torch, triton, mxgpu
from conformance._compile.building import _compile
from conformance._compile.chips import get_chips
from conformance._compile.records import Demands, Job
from mxgpu._launch import Target, recording

a = torch.empty(1024, 1024, dtype=torch.bfloat16, device="meta")
for tile in [(8, 64, 256, 8, 4, 2), (104, 256, 128, 16, 4), (176, 256, 128, 8, 3)]:
    with recording(Target("cuda", 90)) as launches:
        mxgpu.gemm(a, mxgpu.prepare(mxgpu.quantize(a, "mxfp4")), config=mxgpu.GemmConfig("hopper_mxfp4", *tile))
    last, (chip,) = launches[-1], get_chips(["sm90"])
    compiled = _compile(Job(last.kernel, last.args, last.constants, "", chip, Demands(), selected=True))
    with open(sys.argv[1], "wb") as file:
        file.write(compiled.asm["cubin"])
    code = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", sys.argv[1]], text=True)
    print(code.count("WARPGROUP.DEPBAR.LE gsb0, 0x0"))
"""


@pytest.mark.slow
def test_a_job_waits_for_all_of_its_products_only_once(tmp_path):
    """If ptxas cannot follow the loop, it waits after every product. The bits stay right, and the speed goes."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    waits = subprocess.check_output([sys.executable, "-c", ASSEMBLE, tmp_path / "kernel"], env=environment, text=True)
    assert waits.split() == ["1", "1", "1"]
