import numpy as np
import pytest
import torch

import mxgpu
import mxref
from tests.gpu.bridge import FLOATS, NUMPY, assert_quantized, assert_same_bits, to_kernels, to_numpy, to_torch

every_format = pytest.mark.parametrize("format", mxref.FORMATS)
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
MX_FORMATS = [name for name in mxref.FORMATS if name != "nvfp4"]


def every_pattern(dtype):
    """Every 16-bit pattern, in blocks whose members lie a few binades apart. float32 gets their neighbours."""
    rng = np.random.default_rng(0)
    bits = np.arange(1 << 16)
    spread = 1 << (12 if dtype == torch.float16 else 10)
    orders = [np.argsort((bits & 0x7FFF) + rng.integers(0, width, bits.size)) for width in (1, spread, 4 * spread)]
    bits = np.concatenate(orders)
    if dtype == torch.float32:
        return ((bits << 16) + rng.integers(-1, 2, bits.size)).astype(np.uint32).view(np.float32).reshape(-1, 256)
    return bits.astype(np.uint16).view(NUMPY[dtype]).reshape(-1, 256)


def noise(shape, device, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(1)
    values = torch.randn(shape, generator=generator) * 2.0 ** torch.randint(-4, 5, shape, generator=generator)
    return values.to(device, dtype)


def check_both_casts(x, format, axis):
    actual = mxgpu.quantize(x, format, axis)
    expected = mxref.quantize(to_numpy(x), format, axis)
    assert_quantized(actual, expected)
    assert_same_bits(mxgpu.dequantize(actual, x.dtype), mxref.dequantize(expected, NUMPY[x.dtype]))


@pytest.mark.slow
@every_format
@every_dtype
@pytest.mark.parametrize("axis", [0, 1])
def test_quantize_every_pattern(format, dtype, axis, device):
    x = every_pattern(dtype) if axis else every_pattern(dtype).T
    assert_quantized(mxgpu.quantize(to_torch(x, device), format, axis), mxref.quantize(x, format, axis))


@pytest.mark.slow
@pytest.mark.parametrize("format", MX_FORMATS)
@pytest.mark.parametrize("rule", ["even", "round_up", "ceil", 1.75])
def test_every_amax_under_each_rule(format, rule, device):
    tops = np.arange(0, 1 << 31, 1 << 15)
    tops = tops[(tops >> 23 < 18) | (tops >> 23 == 127) | (tops >> 23 > 252)]
    x = np.zeros((3 * tops.size, 32), np.float32)
    x[:, 5] = (tops[:, None] + [-1, 0, 1]).astype(np.uint32).view(np.float32).ravel()
    actual = mxgpu.quantize(to_torch(x, device), format, scale_rule=rule)
    assert_quantized(actual, mxref.quantize(x, format, scale_rule=rule))


@pytest.mark.parametrize("dtype", [torch.float32, *(pytest.param(each, marks=pytest.mark.gpu) for each in FLOATS[1:])])
@pytest.mark.parametrize("tensor_scale", [1.0, 0.37, 2.0**-149, 3e-41, 1e30, 3e38])
def test_nvfp4_under_any_tensor_scale(tensor_scale, dtype, device):
    x = every_pattern(dtype)
    actual = mxgpu.quantize(to_torch(x, device), "nvfp4", tensor_scale=tensor_scale)
    expected = mxref.quantize(x, "nvfp4", tensor_scale=tensor_scale)
    assert_quantized(actual, expected)
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    assert_same_bits(mxgpu.dequantize(actual, narrow), mxref.dequantize(expected, NUMPY[narrow]))


@every_format
@every_dtype
@pytest.mark.parametrize("axis", [0, 1])
def test_dequantize_every_code_with_every_scale(format, dtype, axis, device):
    description = mxref.get_format(format)
    codes = np.tile(np.arange(256) % (1 << description.element.bits), (256, 1)).astype(np.uint8)
    scales = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 256 // description.block_size, axis=1)
    if axis == 0:
        codes, scales = codes.T, scales.T
    mx = mxref.MXArray(codes, scales, format, axis=axis, tensor_scale=0.3 if format == "nvfp4" else None)
    assert_same_bits(mxgpu.dequantize(to_kernels(mx, device), dtype), mxref.dequantize(mx, NUMPY[dtype]))


@pytest.mark.slow
def test_nvfp4_quotients_beside_every_tie(device):
    """Each matrix has its own tensor scale, and elements within two float32 steps of a tie times that scale."""
    count, rng = (1 << 16 if device == "cuda" else 64), np.random.default_rng(0)
    edges = np.arange(16)
    fractions = np.concatenate([edges, 2**23 - 1 - edges, rng.integers(0, 2**23, count - 32)])
    tensor_scales = (rng.integers(0, 252, count) << 23 | fractions | 1).astype(np.uint32).view(np.float32)
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], np.float32)
    nearest = (tensor_scales[:, None, None] * ties).view(np.int32)
    x = np.maximum(nearest + np.arange(-2, 3, dtype=np.int32)[:, None], 0).view(np.float32)
    x = np.concatenate([x, -x], axis=-1)
    actual = mxgpu.quantize(to_torch(x, device), "nvfp4", tensor_scale=to_torch(tensor_scales, device))
    assert_quantized(actual, mxref.quantize(x, "nvfp4", tensor_scale=tensor_scales))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.thorough(sample=2)
def test_nvfp4_of_16_bit_floats_beside_every_tie(dtype, device):
    """Each matrix's tensor scale is within three float32 steps of one that puts an element, or a product, on a tie."""
    count, rng, narrow = (1 << 17 if device == "cuda" else 48), np.random.default_rng(0), NUMPY[dtype]
    bits = rng.integers(1, 0x7C80 if dtype == torch.bfloat16 else 0x6800, count).astype(np.uint16)
    below, value, above = ((bits + np.int32(step)).astype(np.uint16).view(narrow).astype(float) for step in (-1, 0, 1))

    def beside(scales):
        return (scales.astype(np.float32).view(np.int32) + rng.integers(-3, 4, count, np.int32)).view(np.float32)

    scales = beside(value / rng.choice([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], count))
    half = np.stack([below, value, above, 6.0 * scales], axis=1)
    x = rng.permuted(np.tile(np.concatenate([half, -half], axis=1), 4).reshape(count, 2, 16), axis=2).astype(narrow)
    actual = mxgpu.quantize(to_torch(x, device), "nvfp4", tensor_scale=to_torch(scales, device))
    assert_quantized(actual, mxref.quantize(x, "nvfp4", tensor_scale=scales))

    scales = beside((value + above) / 2 / rng.choice([0.5, 1, 1.5, 2, 3, 4, 6], count) / 1.125)
    codes = np.tile(np.arange(16, dtype=np.uint8), (count, 2, 1))
    mx = mxref.MXArray(codes, np.full((count, 2, 1), 0x39, np.uint8), "nvfp4", tensor_scale=scales)
    assert_same_bits(mxgpu.dequantize(to_kernels(mx, device), dtype), mxref.dequantize(mx, narrow))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_nvfp4_scales_beside_every_tie(dtype, device):
    """Each matrix's tensor scale is within three float32 steps of one that puts its block's scale on a tie."""
    count, rng = (1 << 17 if device == "cuda" else 16), np.random.default_rng(0)
    amax = rng.integers(1, 0x7000, count).astype(np.uint16).view(NUMPY[dtype])
    ties = mxref.decode(rng.integers(0, 126, (count, 1), np.uint8) + np.uint8([0, 1]), "e4m3").mean(axis=1)
    bits = (amax.astype(float) / 6 / ties).astype(np.float32).view(np.int32) + rng.integers(-3, 4, count, np.int32)
    scales, x = np.maximum(bits, 1).view(np.float32), np.tile(amax[:, None, None], (1, 2, 16))
    actual = mxgpu.quantize(to_torch(x, device), "nvfp4", tensor_scale=to_torch(scales, device))
    assert_quantized(actual, mxref.quantize(x, "nvfp4", tensor_scale=scales))


def test_nvfp4_dequantize_rounds_once(device):
    # 3 times this is just above the bfloat16 tie 1 + 2^-8, and float32 rounds it onto the tie.
    tensor_scale = np.nextafter(np.float32((1 + 2**-8) / 3), np.float32([0, 1]))
    tensor_scale = np.append(tensor_scale, np.float32((1 + 2**-8) / 3))
    codes, scales = np.full((3, 1, 16), 5, np.uint8), np.full((3, 1, 1), 0x38, np.uint8)
    mx = mxref.MXArray(codes, scales, "nvfp4", tensor_scale=tensor_scale)
    once = mxref.dequantize(mx, NUMPY[torch.bfloat16])
    assert (mxref.dequantize(mx).astype(once.dtype) != once).any()
    assert_same_bits(mxgpu.dequantize(to_kernels(mx, device), torch.bfloat16), once)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e4m3", "nvfp4"])
@pytest.mark.parametrize(
    "shape", [(1,), (77,), (3, 1), (5, 33), (2, 35, 66), (2, 3, 17, 4), (0, 32), (3, 0), (0,)], ids=str
)
def test_any_rank_and_axis(format, shape, device):
    for axis in range(len(shape)):
        check_both_casts(noise(shape, device), format, axis)


VIEWS = {
    "left half": lambda x: x[..., :64],
    "stride a multiple of 2": lambda x: x.view(-1)[: 40 * 66].view(40, 66)[:, :64],
    "odd stride": lambda x: x.view(-1)[: 40 * 65].view(40, 65)[:, :64],
    "misaligned": lambda x: x.view(-1)[1 : 1 + 40 * 64].view(40, 64),
    "transposed": lambda x: x.mT,
    "every other": lambda x: x[:, ::2, ::2],
    "permuted": lambda x: x.permute(2, 0, 1),
    "broadcast": lambda x: x[:, :1].expand(-1, 40, -1),
}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e5m2"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.thorough(sample=2)
def test_views(format, view, axis, device):
    check_both_casts(VIEWS[view](noise((2, 48, 128), device)), format, axis)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3"])
def test_every_width_of_access(format, dtype, axis, device):
    """The compiler arranges the threads anew for each alignment. One block in five holds a NaN."""
    for length in (34, 36, 40, 48, 96):
        x = torch.randn(length, length, generator=torch.Generator().manual_seed(length)).to(dtype)
        x.view(-1)[::157] = float("nan")
        actual, expected = mxgpu.quantize(x.to(device), format, axis), mxref.quantize(to_numpy(x), format, axis)
        assert_quantized(actual, expected)
        assert_same_bits(mxgpu.dequantize(actual, dtype), mxref.dequantize(expected, NUMPY[dtype]))


def test_dequantize_takes_views_of_data_and_scales(device):
    mx = mxgpu.quantize(noise((64, 128), device), "mxfp4")
    whole = to_numpy(mxgpu.dequantize(mx))
    assert_same_bits(mxgpu.dequantize(mxgpu.MXTensor(mx.data[::2, 16:], mx.scales[::2, 1:], "mxfp4")), whole[::2, 32:])
    assert_same_bits(mxgpu.dequantize(mxgpu.MXTensor(mx.data.T, mx.scales.T, "mxfp4", axis=0)), whole.T)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [name for name, layout in mxref.LAYOUTS.items() if layout.holds == "scales"])
@pytest.mark.parametrize(("format", "axis"), [("mxfp4", -1), ("nvfp4", -1), ("mxfp8_e4m3", -2)])
def test_scales_written_swizzled(layout, format, axis, device):
    x = noise((2, 130, 161), device)
    actual = mxgpu.quantize(x, format, axis, scale_layout=layout)
    expected = mxref.quantize(to_numpy(x), format, axis)
    assert_same_bits(actual.scales, mxref.swizzle(expected.scales, layout, axis=axis))
    assert_quantized(actual.to_layout(), expected)


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_tensor_converts_between_layouts(axis, device):
    plain = mxgpu.quantize(noise((2, 70, 99), device), "mxfp4", axis)
    moved = plain.to_layout("hopper_value_mma2", "cdna4_scale").to_layout("hopper_value_mma3", "hopper_scale_w8")
    assert_same_bits(moved.data, mxref.swizzle(to_numpy(plain.data), "hopper_value_mma3", axis=axis))
    assert_same_bits(moved.scales, mxref.swizzle(to_numpy(plain.scales), "hopper_scale_w8", axis=axis))
    assert_same_bits(mxgpu.dequantize(moved), to_numpy(mxgpu.dequantize(plain)))


def test_rows_2_to_the_30_apart(device):
    # Untouched pages cost no memory on the CPU.
    x = torch.empty(2**31 + 32, dtype=torch.bfloat16, device=device).as_strided((3, 32), (2**30, 1))
    x.copy_(noise((3, 32), device))
    check_both_casts(x, "mxfp4", -1)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "axis"), [("mxfp4", 1), ("mxfp8_e4m3", 1), ("mxfp8_e4m3", 0)])
def test_more_than_2_to_the_31_elements(format, axis):
    x = torch.zeros(2**16 + 64, 2**15, dtype=torch.bfloat16, device="cuda")
    x[-128:] = noise((128, 2**15), "cuda")
    expected = mxref.quantize(to_numpy(x[-128:]), format, axis)
    values = mxgpu.dequantize(mxgpu.quantize(x, format, axis), torch.bfloat16)
    assert_same_bits(values[-128:], mxref.dequantize(expected, NUMPY[torch.bfloat16]))
    assert not values[:-128].any()


def zeros(*shape, dtype=torch.uint8, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxgpu.quantize(torch.zeros(32), "mxfp5"), "format: unknown name 'mxfp5'.*mxfp4"),
        (lambda: mxgpu.quantize(torch.zeros(32), "e5m2:3x5:float16"), "format: mxgpu has no kernels for e5m2:3x5"),
        (lambda: mxgpu.MXTensor(zeros(32), zeros(1), "e4m3fnuz:1x32:e8m0"), "format: mxgpu has no kernels"),
        (lambda: mxgpu.quantize(zeros(32, dtype=torch.float64), "mxfp4"), "x: expected torch.float32"),
        (lambda: mxgpu.quantize(np.zeros(32), "mxfp4"), "x: expected a torch.Tensor"),
        (lambda: mxgpu.quantize(torch.zeros(32), "mxfp4", 1), "axis: expected -1 to 0"),
        (lambda: mxgpu.quantize(torch.zeros(()), "mxfp4"), "x: expected at least one axis"),
        (lambda: mxgpu.quantize(torch.zeros(32), "mxfp4", scale_rule="up"), "scale_rule: unknown"),
        (lambda: mxgpu.quantize(torch.zeros(32), "nvfp4", scale_rule="ceil"), "scale_rule: expected 'floor'"),
        (lambda: mxgpu.quantize(torch.zeros(32), "mxfp4", tensor_scale=2.0), "tensor_scale: expected None"),
        (lambda: mxgpu.quantize(torch.zeros(32), "nvfp4", tensor_scale=0.0), "tensor_scale: expected a positive"),
        (lambda: mxgpu.quantize(torch.zeros(2, 32), "mxfp4", scale_layout="hopper_value_mma3"), "scale_layout: exp"),
        (
            lambda: mxgpu.quantize(torch.zeros(2, 32), "mxfp4", scale_layout="marlin_scale"),
            "scale_layout: mxgpu has no",
        ),
        (lambda: mxgpu.swizzle(zeros(2, 32), "aiter_gfx1250_scale"), "layout: mxgpu has no kernel"),
        (lambda: mxgpu.MXTensor(zeros(2, 16), zeros(2, 2), "mxfp4"), r"scales: expected shape \(2, 1\)"),
        (lambda: mxgpu.MXTensor(torch.zeros(2, 16), zeros(2, 1), "mxfp4"), "data: expected torch.uint8"),
        (lambda: mxgpu.MXTensor(zeros(2, 16), zeros(2, 1, device="meta"), "mxfp4"), "scales: expected the device"),
        (lambda: mxgpu.dequantize(zeros(2, 16)), "mx: expected an MXTensor"),
        (lambda: mxgpu.dequantize(mxgpu.MXTensor(zeros(16), zeros(1), "mxfp4"), torch.int8), "dtype: expected"),
        (lambda: mxgpu.dequantize(mxgpu.MXTensor(zeros(16), zeros(1), "mxfp4"), "bfloat16"), "got 'bfloat16'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
