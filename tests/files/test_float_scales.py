import ml_dtypes
import numpy as np
import pytest
import torch

import mxref
from conformance.checkpoints import _diagnosis, _tensor
from tests.files import producers
from tests.files.producers import PRODUCERS, W
from tests.files.test_compare import causes
from tests.files.writers import weights

FLOAT_SCALED = ["DeepSeek V3", "DeepSeek V4 tiles", "FP8 by row", "FP8 by tensor", "compressed-tensors asymmetric"]


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr(_diagnosis, "_MOST_FRUITLESS", 0)


def first_wrong(result):
    code, report = result
    return code, report["tensors"][0]["findings"][0]["first"]


@pytest.mark.parametrize("piece", [64, 1024])
@pytest.mark.parametrize("name", FLOAT_SCALED)
def test_blocks_that_reach_beyond_a_piece(compare, monkeypatch, no_search, name, piece):
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", piece)
    producer, x = PRODUCERS[name], weights((8 if piece == 64 else 40, 160))
    mx = producer.quantize(x)
    code, report = compare({W: x}, producer.arrays(mx))
    assert (code, report["tensors"][0]["detail"]) == (0, "bit-exact")
    mx.codes[7, 141] ^= 1
    assert first_wrong(compare({W: x}, producer.arrays(mx))) == (1, [7, 141])


@pytest.mark.parametrize("name", FLOAT_SCALED)
def test_a_scale_too_large_is_found_though_the_elements_follow_it(compare, no_search, name):
    producer, x = PRODUCERS[name], weights((136, 256))
    mx = producer.quantize(x)
    mx.scales[-1, -1] += 2 if mx.scales.dtype == np.uint8 else mx.scales[-1, -1] / 8
    mx = mxref.quantize(x, mx.format, scales=mx.scales, zero_points=mx.zero_points)
    place = [(count - 1) * size for count, size in zip(mx.scales.shape, mx.description.block_shape(2), strict=True)]
    assert first_wrong(compare({W: x}, producer.arrays(mx))) == (1, place)


def test_fused_layers_may_share_the_larger_scale(compare, no_search):
    first = {"q.weight": weights(), "k.weight": weights(seed=1) / 3}

    def second(owner):
        scales = mxref.quantize(first[owner], "e4m3:tensor:float32").scales
        written = {
            name: producers.fp8()(mxref.quantize(x, "e4m3:tensor:float32", scales=scales)) for name, x in first.items()
        }
        return {key.replace(W, name): array for name, parts in written.items() for key, array in parts.items()}

    assert (compare(first, second("q.weight"), "--only", "k.")[0], compare(first, second("k.weight"))[0]) == (0, 1)


@pytest.mark.slow
def test_the_cause_is_named(compare):
    x = weights((8, 256))
    mx = mxref.quantize(x, "e4m3:128x128:float32")
    assert causes(compare({W: x}, producers.fp8("_scale_inv", np.reciprocal)(mx))) == ["scale-misapplied"]


@pytest.mark.parametrize("extra", ["", ":zero_point"])
def test_int4_computed_in_the_weights_dtype(compare, no_search, extra):
    x = weights((64, 256), ml_dtypes.bfloat16)
    blocks = torch.from_numpy(x.astype(np.float32)).bfloat16().view(64, 2, 128)
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    scales = (high - low) / 15 if extra else torch.maximum(high, -low) / 7.5
    zeros = (-8 - low / scales).clamp(-8, 7).round() if extra else torch.zeros_like(low)
    codes, zeros = (mxref.encode(v.float().numpy().reshape(64, -1), "int4") for v in (blocks / scales + zeros, zeros))
    format = f"int4:1x128:bfloat16{extra}"
    mx = mxref.MXArray(codes, scales.float().numpy()[..., 0], format, zero_points=zeros if extra else None)
    code, report = compare({W: x}, producers.packed_integers(mx))
    assert (code, report["dialects"][format]["arithmetic"]) == (0, "bfloat16")
    mx.codes[9, 9] ^= 1
    assert first_wrong(compare({W: x}, producers.packed_integers(mx))) == (1, [9, 9])
