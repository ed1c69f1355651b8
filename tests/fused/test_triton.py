"""The intervals and the fused judges against Triton's own arithmetic: a GPU's, or else the interpreter's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from conformance import erf
from conformance._intervals import Bounds, Interval

FUNCTIONS = [
    lambda a, b: a / b,
    lambda a, b: np.exp(a),
    lambda a, b: np.exp2(a),
    lambda a, b: np.log(a),
    lambda a, b: np.sqrt(a),
    lambda a, b: 1 / np.sqrt(a),
    lambda a, b: erf(a),
    lambda a, b: a / (1 + np.exp(-a)) * b,
    lambda a, b: a * b + a,
    lambda a, b: a / np.sqrt((a * a).mean(-1, keepdims=True) + 1e-6),
]


@triton.jit
def _functions(x, y, out, size, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    a, b = tl.load(x + at), tl.load(y + at)
    results = (
        a / b, tl.exp(a), tl.exp2(a), tl.log(a), tl.sqrt(a), tl.rsqrt(a), tl.erf(a), a * tl.sigmoid(a) * b, a * b + a,
        a * tl.rsqrt(tl.sum(a * a) / WIDTH + 1e-6),
    )  # fmt: skip
    for index in tl.static_range(10):
        tl.store(out + index * size + at, results[index])


@triton.jit
def _product(a, b, out, K: tl.constexpr):
    rows, k = tl.arange(0, 64), tl.arange(0, K)
    sums = tl.dot(tl.load(a + rows[:, None] * K + k), tl.load(b + rows * K + k[:, None]))
    tl.store(out + rows[:, None] * 64 + rows, sums)


def outside(reference, inputs, values):
    bounds = reference(*(Interval(Bounds.of(each)) for each in inputs)).bounds
    is_inside = (bounds.low <= values) & (values <= bounds.high) | np.isnan(bounds.low) & np.isnan(values)
    assert bounds.is_free.mean() < 0.3
    return np.count_nonzero(~is_inside & ~bounds.is_free)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_approximate_instructions_stay_inside_the_intervals(device):
    rng, rows = np.random.default_rng(0), 512 if device == "cuda" else 16
    inputs = rng.standard_normal((2, rows, 4096)) * np.exp2(rng.integers(-12, 6, (2, rows, 1)))
    # Powers of two, on which the intervals have no width.
    inputs[:, :4] = np.exp2(rng.integers(-20, 20, (2, 4, 4096)))
    inputs[0, 0] = 2.0**14
    inputs = inputs.astype(np.float32)
    out = torch.empty((10, rows, 4096), device=device)
    _functions[(rows,)](*torch.from_numpy(inputs).to(device), out, rows * 4096, 4096)
    assert [outside(f, inputs, got) for f, got in zip(FUNCTIONS, out.cpu().numpy(), strict=True)] == [0] * 10


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [torch.randn, torch.rand, lambda *shape: torch.randn(*shape).round()])
def test_tensor_cores_stay_inside_the_intervals(dtype, make):
    torch.manual_seed(0)
    operands, out = make(2, 64, 256).to(dtype), torch.empty((64, 64), device="cuda")
    _product[(1,)](*operands.cuda(), out, 256)
    assert outside(lambda a, b: a @ b.T, operands.double().numpy(), out.cpu().numpy()) == 0


@pytest.mark.slow
def test_triton_kernels_and_the_examples_get_their_verdicts(tmp_path, device, warm_mxcheck):
    examples = [f"examples/{name}.py" for name in ("rows_and_columns", "hadamard_nvfp4", "gated_moe")]
    options = "--level", "quick", "--jobs", 1, "--out", tmp_path
    done = warm_mxcheck("run", "tests/fused/in_triton.py", *examples, *options, cwd=Path(__file__).parents[2])
    records = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))["subjects"]
    found = {
        each["name"]: [finding["cause"] for finding in each["findings"]] or (each["verdict"], each["dialect"]["rounds"])
        for each in records
    }
    wanted = {
        "silu_sigmoid_mxfp8_e4m3": ("pass", "none"),
        "silu_division_mxfp4": ("pass", "silu, result"),
        "quantize_both_ways": ("pass", "none"),
        "rotate_and_quantize": ("pass", "none"),
        "expert_by_expert": ("pass", "hidden"),
    }
    if device == "cuda":
        wanted |= {"norm_mxfp8_e4m3": ("pass", "none"), "norm_mxfp4": ("pass", "normalized, result")}
        wanted |= {f"silu_tanh_{format}": ["approximate-activation"] for format in ("mxfp4", "mxfp8_e4m3")}
    assert found == wanted, done.stdout
