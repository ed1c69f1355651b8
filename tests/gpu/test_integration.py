"""The public operations where torch programs put them: in graphs, on streams, and under the compiler."""

import pytest
import torch

import mxgpu
from tests.gpu.products import operand


def casts(x):
    fp4, fp8 = mxgpu.quantize(x, "nvfp4"), mxgpu.quantize(x, "mxfp8", 0, "round_up", scale_layout="blackwell_scale")
    return [fp4.data, mxgpu.dequantize(fp4, torch.bfloat16), mxgpu.dequantize(fp8)]


def products(x):
    weight, activations = mxgpu.quantize(x, "mxfp4"), mxgpu.quantize(x[:5], "mxfp8")
    split = mxgpu.GemmConfig(split=2)
    return [mxgpu.gemm(x[:3], mxgpu.prepare(weight)), mxgpu.gemm(activations, weight, torch.float32, config=split)]


def groups(x):
    weights = mxgpu.prepare(mxgpu.quantize(x.view(2, -1, x.shape[1]), "mxfp4"))
    offsets = torch.arange(3, device=x.device) * (len(x) // 2)
    listed = mxgpu.grouped_gemm([x[:3], x[:1, :64]], [mxgpu.quantize(x, "nvfp4"), mxgpu.quantize(x[:, :64], "nvfp4")])
    return [mxgpu.grouped_gemm(x, weights, offsets), *listed]


def fused(x):
    residual, values = x * 2, torch.empty_like(x)
    normed = mxgpu.add_rms_norm_quantize(x, residual, x[0], 1e-6, "e4m3:tensor:float32")
    gated = mxgpu.silu_mul_quantize(x, residual, "e2m1:16x16:e4m3:tensor_scale", nvfp4_order="compressed_tensors")
    mxgpu.dequantize(mxgpu.quantize(residual, "e4m3:tensor:float32", out=normed), out=values)
    return [residual, values, gated.data, gated.tensor_scale, mxgpu.gemm(x, x, bias=x[:, 0].float())]


PROGRAMS = [casts, products, groups, fused]


def assert_equal(actual, expected):
    assert all(torch.equal(one, other) for one, other in zip(actual, expected, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.thorough(sample=4)
def test_under_torch_compile(program, dynamic, device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(program, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in (16, 24):
        x = operand("bf16", (rows, 128), device)
        assert_equal(compiled(x), program(x))


@pytest.mark.gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_graph_replays_on_new_data(program, device):
    x = operand("bf16", (16, 128), device)
    program(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = program(x)
    for seed in (1, 2):
        x.copy_(operand("bf16", (16, 128), device, seed))
        expected = program(x)
        graph.replay()
        assert_equal(results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_work_waits_for_its_own_stream_and_never_for_the_host(program, device):
    x = operand("bf16", (16, 128), device)
    expected, late = program(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = program(late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_equal(results, expected)


def test_a_lazily_negated_view_has_the_values_that_it_shows(device):
    x = torch.randn(4, 64, device=device)
    view = torch.complex(x, -x).conj().imag
    assert view.is_neg()
    assert torch.equal(*(mxgpu.dequantize(mxgpu.quantize(each, "nvfp4")) for each in (x, view)))
    a, weight = x.bfloat16(), mxgpu.quantize(x, "mxfp4")
    assert torch.equal(mxgpu.gemm(torch._neg_view(-a), weight), mxgpu.gemm(a, weight))
    with pytest.raises(ValueError, match="lazily negated"):
        mxgpu.gemm(a, weight, out=torch._neg_view(a.new_empty(4, 4)))
