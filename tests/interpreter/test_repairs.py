"""Each test holds for a compiled kernel, and so must hold for the repaired interpreter. On a GPU it runs compiled."""

import contextlib
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl
from triton.language import clamp

from conformance._worker.repairs import repair

NAN, INF = float("nan"), float("inf")
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
# Compiled, these casts are exact from Hopper on, and absent or rounded twice before it.
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0), reason="needs sm90 or later"
)


@pytest.fixture(autouse=True)
def repaired():
    with repair() if triton.knobs.runtime.interpret else contextlib.nullcontext():
        yield


@triton.jit
def _map(x, y, out, count, number, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, FUNCTION(tl.load(x + at, inside), tl.load(y + at, inside), number), inside)


@pytest.fixture
def mapped(device):
    def run(function, x, y=None, dtype=None, number=0.0):
        x, block = x.to(device), 1 << 16 if triton.knobs.runtime.interpret and len(x) > 256 else 256
        out = torch.empty_like(x, dtype=dtype)
        _map[(triton.cdiv(len(x), block),)](x, x if y is None else y.to(device), out, len(x), number, function, block)
        return out.cpu()

    return run


def assert_same(actual, expected):
    """In every bit, but for which NaN it is."""
    assert actual.dtype == expected.dtype
    actual, expected = (torch.where(x.double().isnan(), NAN, x.double()).view(torch.int64) for x in (actual, expected))
    assert torch.equal(actual, expected)


def every(dtype):
    return torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def float32s():
    """Every tie of FP8 and bf16, and both neighbours of each."""
    high = torch.arange(1 << 16, dtype=torch.int64)[:, None] << 16
    return (high | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).flatten().int().view(torch.float32)


def gaussian(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def same(x, y, number):
    return x


@needs_fp8
@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cast_to_fp8_rounds_to_nearest_even_and_saturates(mapped, source, dtype):
    x, largest = float32s() if source == torch.float32 else every(source), torch.finfo(dtype).max
    assert_same(mapped(same, x, dtype=dtype), x.float().clamp(-largest, largest).to(dtype))


@needs_fp8
@pytest.mark.parametrize("source", [*FP8, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_code_is_widened_to_its_value(mapped, source, dtype):
    assert_same(mapped(same, every(source), dtype=dtype), every(source).float().to(dtype))


@pytest.mark.parametrize("x", [float32s(), every(torch.float16), torch.arange(-3000, 3000).int(), torch.arange(2) > 0])
def test_a_cast_to_bf16_rounds_to_nearest_even(mapped, x):
    assert_same(mapped(same, x, dtype=torch.bfloat16), x.bfloat16())


@triton.jit
def toward_zero(x, y, number):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


def test_a_cast_toward_zero_drops_bits(mapped):
    x = float32s()[~float32s().isnan()]
    assert_same(mapped(toward_zero, x, dtype=torch.bfloat16), (x.view(torch.int32) & -65536).view(x.dtype).bfloat16())


def test_a_cast_to_an_integer_saturates(mapped):
    x = torch.tensor([2.9, -2.9, 1e10, -INF, INF, NAN])
    assert mapped(same, x, dtype=torch.int32).tolist() == [2, -2, 2**31 - 1, -(2**31), 2**31 - 1, 0]


@triton.jit
def add(x, y, number):
    return x + y


@triton.jit
def multiply(x, y, number):
    return x * y


@triton.jit
def by_constant(x, y, number):
    return x * 1.5


@triton.jit
def by_argument(x, y, number):
    return x * number


@triton.jit
def choose(x, y, number):
    return tl.where(x < y, x - y, tl.abs(x))


@triton.jit
def count_true(x, y, number):
    return (x >= y).to(tl.bfloat16)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (add, lambda x, y: x + y),
        (multiply, lambda x, y: x * y),
        (by_constant, lambda x, y: x * 1.5),
        (by_argument, lambda x, y: x.float() * 0.3),
        (choose, lambda x, y: torch.where(x < y, x - y, x.abs())),
        (count_true, lambda x, y: (x >= y).bfloat16()),
    ],
)
def test_bf16_arithmetic(mapped, function, expected):
    x = every(torch.bfloat16)
    y = torch.where(torch.arange(len(x)) % 2 == 0, gaussian(len(x)), x.roll(129))
    assert_same(mapped(function, x, y, torch.float32, 0.3), expected(x, y).float())


@triton.jit
def fused(x, y, number):
    return tl.fma(x, y, number)


def test_fma_rounds_once(mapped):
    # The second product is just under half a step of the term, so a sum in float64 would be a tie.
    x, y = torch.tensor([-1 - 2.0**-12, 2.0**-24 + 2.0**-47]), torch.tensor([1 + 2.0**-12, 1 - 2.0**-23])
    term = 1 + 2.0**-23
    exact = Fraction(x[0].item()) * Fraction(y[0].item()) + Fraction(term)
    assert mapped(fused, x, y, number=term).tolist() == [exact, term]


@triton.jit
def larger(x, y, number):
    return tl.maximum(x, y)


@triton.jit
def smaller_or_nan(x, y, number):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


def test_a_maximum_drops_nan_unless_told_to_keep_it(mapped):
    x, y = torch.tensor([NAN, 1, 3]), torch.tensor([2, NAN, 2])
    assert_same(mapped(larger, x, y), torch.tensor([2.0, 1, 3]))
    assert_same(mapped(smaller_or_nan, x, y), torch.tensor([NAN, NAN, 2]))


@triton.jit
def largest(x, y, number):
    of_pairs = tl.max(tl.reshape(x, (x.shape[0] // 2, 2)), 1)
    return tl.maximum(x, y) + tl.interleave(of_pairs, of_pairs)


def test_a_maximum_drops_a_signalling_nan_too(mapped):
    x = torch.tensor([0x40000000, 0x7F800001, 0x7F800001, 0x40400000], dtype=torch.int32).view(torch.float32)
    assert mapped(largest, x, torch.ones(4)).tolist() == [4, 3, 4, 6]


def test_arithmetic_gives_one_nan(mapped):
    assert mapped(multiply, torch.tensor([INF, -NAN]), torch.zeros(2)).view(torch.int32).tolist() == [0x7FFFFFFF] * 2


@triton.jit
def clamped(x, y, number):
    return tl.clamp(x, -6, 6)


@triton.jit
def clamped_between_constants(x, y, number):
    most = 6
    return tl.clamp(x, min=-most, max=most, propagate_nan=tl.PropagateNan.ALL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [clamped, clamped_between_constants])
def test_a_clamp_takes_integer_bounds(mapped, function, dtype):
    x = torch.tensor([-INF, -6.5, -0.75, 5.5, 7], dtype=dtype)
    assert_same(mapped(function, x), x.clamp(-6, 6))


@triton.jit
def clamped_exponent(x, y, number):
    return clamp(x.abs().log2().floor() - 2, min=-127, max=127)


def test_methods_and_names_imported_alone_are_tritons(mapped):
    assert mapped(clamped_exponent, torch.tensor([0, -0.3, 5, INF])).tolist() == [-127, -4, 0, 127]


@triton.jit
def negated(x, y, number):
    return not x > 0


@triton.jit
def joined(x, y, number):
    return (x > 0 and y > 0 and True) or (number > 1 and x < y)


@triton.jit
def pythons_own(x, y, number):
    return max(x, y, number) - min(x, y)


@pytest.mark.filterwarnings("ignore:.*(Logical operators|builtin m)")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (negated, lambda x, y: x <= 0),
        (joined, lambda x, y: (x > 0) & (y > 0) | (x < y)),
        (pythons_own, lambda x, y: x.maximum(y).clamp(min=1.5) - x.minimum(y)),
    ],
)
def test_pythons_words_work_on_each_element(mapped, function, expected):
    x, y = gaussian(2, 200, dtype=torch.float32)
    assert_same(mapped(function, x, y, number=1.5), expected(x, y).float())


@triton.jit
def _loops(out, count, flag):
    total = tl.zeros((), tl.int64)
    for index in range(count):
        total += index.to(tl.int64) << 32
    for index in tl.range(count, 0, step=-2, num_stages=1):
        total += (index - 4) // 2
    if flag and not count < 0:
        tl.store(out, total)


def test_a_loop_counts_in_tensors(device):
    out = torch.zeros(1, dtype=torch.int64, device=device)
    _loops[(1,)](out, 5, True)
    # Triton's division goes toward zero.
    assert out.item() == (10 << 32) - 1


THREE = tl.constexpr(3)


@triton.jit
def _constants(out, N: tl.constexpr):
    tl.store(out, (N % THREE) + (N >> THREE) + (N << THREE) + (N & THREE) + (N | THREE) + (N ^ THREE))


def test_a_constexpr_argument_meets_a_global_one(device):
    out = torch.zeros(1, dtype=torch.int32, device=device)
    _constants[(1,)](out, 13)
    assert out.item() == 1 + 1 + 104 + 1 + 15 + 14


@triton.jit
def _products(a, b, out, sums, SIDE: tl.constexpr):
    rows = tl.arange(0, SIDE)
    at = rows[:, None] * SIDE + rows[None, :]
    product = tl.dot(tl.load(a + at), tl.load(b + at))
    tl.store(out + at, product)
    tl.atomic_add(sums + rows, tl.sum(tl.load(a + at).to(tl.bfloat16), 1))


@needs_fp8
@pytest.mark.parametrize("dtype", [torch.bfloat16, *FP8])
def test_products_and_sums(device, dtype):
    a, b = gaussian(2, 32, 32, dtype=torch.float32).round().clamp(-2, 2)
    out, sums = torch.empty(32, 32, device=device), torch.ones(32, dtype=torch.bfloat16, device=device)
    _products[(2,)](a.to(device, dtype), b.to(device, dtype), out, sums, 32)
    assert torch.equal(out.cpu(), a @ b) and torch.equal(sums.float().cpu(), 1 + 2 * a.sum(1))
