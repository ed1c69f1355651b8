"""What is particular to the Hopper kernel: its decoders, and the ways in which programs share a product."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import mxgpu
import mxref
from mxgpu._gemm import hopper
from mxgpu._gemm.config import programs_per_processor, slices_per_program
from mxgpu._launch import target_of
from tests.gpu.bridge import assert_same_bits, to_kernels, to_reference
from tests.gpu.products import assert_product, check_gemm, check_grouped, needs_hopper, operand
from tests.gpu.test_hopper_tiles import CRAMPED

pytestmark = needs_hopper
FORMATS = ["mxfp4", "nvfp4", "mxfp8_e4m3"]


def hopper_configs(a, b):
    kernel = mxgpu.gemm_configs(a, b)[0].kernel
    assert kernel != "portable"
    return [config for config in mxgpu.gemm_configs(a, b) if config.kernel == kernel]


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_with_every_scale_in_every_place(format, device):
    """Each row of weights has one code that is not zero, in a column that moves, beside blocks of other scales."""
    description = mxref.get_format(format)
    code, scale = (each.ravel() for each in np.indices((1 << description.element.bits, 256), np.uint8))
    row = np.arange(len(code))
    column = np.random.default_rng(0).integers(0, 128, len(row))
    codes = np.zeros((len(row), 128), np.uint8)
    scales = np.full((len(row), 128 // description.block_size), 60, np.uint8)
    codes[row, column], scales[row, column // description.block_size] = code, scale
    weights = mxref.MXArray(codes, scales, format, tensor_scale=1.0 if description.has_tensor_scale else None)
    a, b = torch.ones(1, 128, dtype=torch.bfloat16, device=device), mxgpu.prepare(to_kernels(weights, device))
    values = mxref.dequantize(weights, ml_dtypes.bfloat16).astype(np.float32)
    assert_same_bits(mxgpu.gemm(a, b, torch.float32), values.sum(axis=1)[None] + np.float32(0))


@pytest.mark.parametrize(
    "tile", [(8, 64, 64, 8), (8, 64, 256, 16), (104, 128, 128, 8), (24, 256, 256, 8), (8, 512, 128, 16)]
)
def test_one_large_scale_in_any_place_of_a_step_is_seen(tile, device):
    """It rules out mxfp4's shortcut for that step. Each step here has one, in another place."""
    config = mxgpu.GemmConfig("hopper_mxfp4", *tile, stages=2, split=tile[3] // 4 if tile[1] == 64 else 1)
    places = config.block_n * config.block_k // 32
    steps = (127 + 3 * torch.eye(places, dtype=torch.uint8, device=device)).view(places, config.block_n, -1)
    scales = steps.transpose(0, 1).flatten(1).repeat(1, config.split)
    ones = torch.full((config.block_n, 16 * scales.shape[1]), 0x22, dtype=torch.uint8, device=device)
    a, b = (
        torch.ones(1, 32 * scales.shape[1], dtype=torch.bfloat16, device=device),
        mxgpu.MXTensor(ones, scales, "mxfp4"),
    )
    expected = a.shape[1] + 7 * config.block_k * config.split
    assert (mxgpu.gemm(a, mxgpu.prepare(b), torch.float32, config=config) == expected).all()


@pytest.mark.parametrize("config", [*CRAMPED, mxgpu.GemmConfig("hopper_bf16", 48, 512, 64, 16, 3)], ids=str)
def test_configurations_that_are_never_selected(config, device):
    weights = {"hopper_nvfp4": "nvfp4", "hopper_mxfp8": "mxfp8_e4m3"}.get(config.kernel, "mxfp4")
    a, b = operand("bf16", (70, 4288), device), mxgpu.prepare(operand(weights, (600, 4288), device))
    check_gemm(a, b, torch.float32, config=config)


@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("format", FORMATS[1:])
def test_every_configuration_of_the_other_decoders(format, share, device):
    a, b = operand("bf16", (264, 1344), device), mxgpu.prepare(operand(format, (200, 1344), device))
    for config in hopper_configs(a, b)[share::4]:
        check_gemm(a, b, torch.float32, config=config)
    a, b = operand("bf16", (136, 158), device), mxgpu.prepare(operand(format, (4, 67, 158), device))
    for config in hopper_configs(a, b)[share::12]:
        check_grouped(a, b, [5, 0, 130, 1], config=config)


TILES = [
    mxgpu.GemmConfig("hopper_mxfp4", 16, 64, 128, 16, 6, split=4),
    mxgpu.GemmConfig("hopper_mxfp4", 48, 128, 128, 8, 4),
    mxgpu.GemmConfig("hopper_mxfp4", 152, 256, 128, 8, 3),
    mxgpu.GemmConfig("hopper_mxfp4", 40, 64, 128, 8, 6, split=2),
    mxgpu.GemmConfig("hopper_bf16", 160, 128, 64, 8, 4),
]


@pytest.mark.parametrize(("splits", "rounds"), [(1, 1.1), (1, 2.2), (2, 0.9), (3, 1.3), (7, 2.2)])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_sums_that_pass_between_programs(tile, splits, rounds, device, monkeypatch):
    """Part of a last round is shared out. Slices come in one round, shared, or with a program each."""
    # Sharing is tested whether it pays or not.
    monkeypatch.setattr(hopper, "steps_worth_sharing", lambda *_: 0.01)
    config = replace(tile, split=splits * slices_per_program(tile))
    room = target_of(torch.empty(0, device=device)).processors * programs_per_processor(config)
    n, k = int(rounds * room / splits) * config.block_n - 8, 2048 * slices_per_program(tile)
    a = operand("bf16", (config.block_m - 1, k), device)
    b = mxgpu.quantize(torch.randn(n, k, device=device, generator=torch.Generator(device).manual_seed(0)), "mxfp4")
    weight = mxgpu.prepare(b) if tile.kernel == "hopper_mxfp4" else mxgpu.dequantize(b, torch.bfloat16)
    first = mxgpu.gemm(a, weight, torch.float32, config=config)
    assert all(torch.equal(mxgpu.gemm(a, weight, torch.float32, config=config), first) for _ in range(50))
    columns = torch.arange(0, n, 61, device=device)
    sampled = to_reference(mxgpu.MXTensor(b.data[columns], b.scales[columns], "mxfp4"))
    assert_product(first[::13, columns], a[::13], sampled, mxgpu.gemm_accumulator(a, weight, config=config))


@pytest.mark.parametrize(("tile", "splits"), list(itertools.product(TILES[:2], [1, 3])), ids=str)
def test_groups_whose_sums_pass_between_programs(tile, splits, device, monkeypatch):
    monkeypatch.setattr(hopper, "steps_worth_sharing", lambda *_: 0.01)
    sizes = np.random.default_rng(splits).integers(0, 3, 300) if splits == 1 else np.array([0, 20, 1, 0, 50])
    a, b = operand("bf16", (sizes.sum(), 4096), device), operand("mxfp4", (1, 136, 4096), device)
    data, scales = (torch.cat([part.roll(group, 1) for group in range(len(sizes))]) for part in (b.data, b.scales))
    b = mxgpu.prepare(mxgpu.MXTensor(data, scales, "mxfp4"))
    check_grouped(a, b, sizes, config=replace(tile, split=splits * slices_per_program(tile)))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tile", [mxgpu.GemmConfig("hopper_mxfp4", 8, 64, 256, 8, 4, 2), TILES[1]], ids=str)
def test_sums_pass_between_programs_that_would_otherwise_pair_up(tile, splits, device, monkeypatch):
    """The device decides, from the tiles that the groups have. These are on both sides of each limit."""
    monkeypatch.setattr(hopper, "most_units_unpaired", lambda config, steps, processors: 3 * processors // 2)
    config, processors = replace(tile, split=splits * tile.split), target_of(torch.empty(0, device=device)).processors
    a, b = operand("bf16", (2 * processors, 3072), device), operand("mxfp4", (1, 8, 3072), device)
    data, scales = (torch.cat([part.roll(group, 2) for group in range(len(a))]) for part in (b.data, b.scales))
    stack = mxgpu.prepare(mxgpu.MXTensor(data, scales, "mxfp4"))
    unpaired = [limit // splits + extra for limit in (processors, 3 * processors // 2) for extra in (0, 1)]
    for tiles in unpaired:
        rows = np.bincount(np.arange(len(a)) % tiles, minlength=len(a))
        check_grouped(a, stack, rows, config=config)
    dense = mxgpu.prepare(operand("mxfp4", (unpaired[1] * tile.block_n, 1024), device))
    check_gemm(a[:1, :1024], dense, torch.float32, config=config)


@pytest.mark.parametrize(("tails", "k"), [(2, 2048), (3, 1472), (4, 64)])
def test_short_last_slices_that_pass_between_programs(tails, k, device):
    a, b = operand("bf16", (100, k), device), mxgpu.prepare(operand("mxfp4", (3, 600, k), device))
    config = replace(TILES[1], split=2, tails=tails)
    check_gemm(a, mxgpu.prepare(operand("mxfp4", (600, k), device)), torch.float32, config=config)
    check_grouped(a, b, [3, 0, 97], config=config)


def test_falling_offsets_stay_inside_the_workspace_and_the_result(device):
    a, b = operand("bf16", (6, 512), device), mxgpu.prepare(operand("mxfp4", (41, 8, 512), device))
    frame, offsets = torch.full((30, 8), 7.0, device=device), torch.tensor([0, 6] * 21, device=device)
    mxgpu.grouped_gemm(a, b, offsets, out=frame[12:18], config=replace(TILES[1], split=2))
    assert (frame[:12] == 7).all() and (frame[18:] == 7).all()


def test_products_that_wait_for_their_own_programs_can_run_at_once(device):
    a, b = operand("bf16", (40, 2048), device), mxgpu.prepare(operand("mxfp4", (12800, 2048), device))
    config = replace(TILES[1], split=3)
    expected, results = mxgpu.gemm(a, b, config=config), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            results += [mxgpu.gemm(a, b, config=config) for _ in range(10)]
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
