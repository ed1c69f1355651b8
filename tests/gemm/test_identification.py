import numpy as np
import pytest

import mxref
from conformance._diagnosis.referee import Referee
from tests.gemm.harness import check, engine_for, plain, values
from tests.gemm.operands import BF16

ALL_BITS = {"all bits of the identified accumulator"}


def summing_as(model, dtype=np.float32):
    return lambda a, b: mxref.gemm(a, b, dtype, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formats", "dtype", "model"),
    [
        (("bf16", "bf16"), BF16, "hopper_16bit"),
        (("fp16", "fp16"), np.float16, "ampere_16bit"),
        (("bf16", "mxfp4"), BF16, "hopper_tf32"),
        (("mxfp4", "mxfp4"), np.float32, "hopper_16bit"),
        (("nvfp4", "nvfp4"), BF16, "hopper_16bit"),
        (("mxfp8", "mxfp8"), BF16, "blackwell_fp8"),
        (("e4m3", "e4m3"), BF16, "hopper_fp8"),
        (("e4m3", "e4m3"), BF16, "hopper_fp8,promote=128"),
        (("e4m3", "e5m2"), np.float32, "ada_fp8,promote=64"),
        (("bf16", "bf16"), BF16, "hopper_16bit,terms=4,alignment_bits=27,rounding=nearest_even"),
        (("e4m3", "e4m3"), np.float32, "hopper_16bit,terms=32,alignment_bits=17,sum_bits=15,input_bits=8"),
    ],
)
@pytest.mark.thorough(sample=2)
def test_a_model_is_identified_and_then_gives_all_bits(formats, dtype, model):
    found = engine_for(summing_as(model, dtype), *formats)
    assert found.referee.describe()["accumulator"] == model
    assert "5 of 5 probes" in found.referee.notes()[-1]
    assert not check(found, ALL_BITS)


def test_the_result_says_what_the_model_does():
    notes = engine_for(summing_as("hopper_fp8,promote=128"), "e4m3", "e4m3").referee.notes()
    for words in ("32 terms per step", "13 fraction bits", "toward zero", "every 128 terms"):
        assert words in notes[0]


@pytest.mark.slow
def test_a_last_bit_that_only_a_model_can_see_is_a_finding_if_the_model_is_declared():
    def off_on_small_sums(a, b):
        out = mxref.gemm(a, b, accumulator="hopper_16bit")
        rounded = out != mxref.gemm(a, b, np.float64)
        # No probe has activations this large.
        return np.where(rounded & (np.abs(values(a)).max() > 4), np.nextafter(out, np.float32(0)), out)

    found = engine_for(off_on_small_sums, "bf16", "mxfp4")
    assert found.referee.describe()["accumulator"] == "hopper_16bit"
    assert not check(found, ALL_BITS)
    assert found.referee.describe()["accumulator"] == "unidentified"
    assert "hopper_16bit fitted the probes, but not" in found.referee.notes()[-1]
    declared = engine_for(off_on_small_sums, "bf16", "mxfp4", accumulator="hopper_16bit", bit_exact=True, max_k=256)
    assert check(declared, {"any codes"}) == {"unexplained"}


@pytest.mark.slow
def test_a_library_may_choose_its_kernel_and_split_by_shape():
    def library(a, b):
        (m, k), n = a.shape, b.shape[0]
        if min(m, n) == 1:
            return (a.astype(np.float32) @ b.astype(np.float32).T).astype(BF16)
        split = f",split={-(-k // 192) * 64}" if k >= 512 else ""
        return mxref.gemm(a, b, BF16, ("hopper_16bit" if k % 8 == n % 8 == 0 else "ampere_16bit") + split)

    found = engine_for(library, "bf16", "bf16")
    assert found.referee.describe()["accumulator"] == "hopper_16bit"
    assert "torch_reductions=True" in found.referee.notes()[-1]
    assert "At 64 × 96 × 1024 it sums as hopper_16bit,split=384." in found.referee.notes()
    assert not check(found, ALL_BITS | {"random data under unit scales", "any codes", "rounding errors alone"}, 10**6)


def test_a_sum_is_called_exact_only_if_a_long_one_is():
    def tiles_backwards(a, b):
        return sum(plain(a[:, k : k + 160], values(b)[:, k : k + 160]) for k in range(0, a.shape[1], 160)[::-1])

    assert (
        engine_for(tiles_backwards, "bf16", "mxfp4", level="quick").referee.describe()["accumulator"] == "unidentified"
    )
    twice_rounded = engine_for(lambda a, b: plain(a, b).astype(np.float16), "fp16", "fp16")
    assert twice_rounded.referee.describe()["accumulator"] == "exact"
    assert not check(twice_rounded, ALL_BITS, 10**6)


def test_an_unknown_order_falls_back_to_the_bound():
    def interleaved(a, b):
        return sum(plain(values(a)[:, lane::3], values(b)[:, lane::3]) for lane in range(3))

    found = engine_for(interleaved, "bf16", "mxfp4", level="quick")
    assert found.referee.describe()["accumulator"] == "unidentified"
    assert not check(found)


def test_an_fp8_tensor_core_must_be_declared_for_block_scaled_operands():
    weak = summing_as("hopper_fp8")
    found = engine_for(weak, "mxfp8", "mxfp8", level="quick")
    assert check(found) == {"narrow-sum"}
    assert 'accumulator="hopper_fp8"' in found.found["narrow-sum"].cause.summary
    assert not check(engine_for(weak, "mxfp8", "mxfp8", level="quick", accumulator="hopper_fp8"))
    assert check(engine_for(weak, "e4m3", "e4m3", level="quick", accumulator="float32")) == {"narrow-sum"}


def test_a_declared_model_is_a_floor_unless_it_is_bit_exact():
    ampere = summing_as("ampere_16bit")
    assert not check(engine_for(ampere, "bf16", "mxfp4", level="quick", accumulator="ampere_16bit", bit_exact=True))
    assert not check(engine_for(plain, "bf16", "mxfp4", level="quick", accumulator="hopper_16bit"))
    found = engine_for(ampere, "bf16", "mxfp4", level="quick", accumulator="hopper_16bit", bit_exact=True)
    assert check(found) == {"accumulator-differs"}
    assert "bits of ampere_16bit" in found.found["accumulator-differs"].cause.summary


def test_saved_state_restores_the_models():
    first = engine_for(summing_as("hopper_fp8,promote=128", BF16), "e4m3", "e4m3").referee
    second = Referee(first.subject)
    second.restore(first.state())
    assert second.state() == first.state()
    assert second.describe() == {"output": "bfloat16", "accumulator": "hopper_fp8,promote=128"}
