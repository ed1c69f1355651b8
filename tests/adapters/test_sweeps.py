"""The exhaustive level: the sweeps leave out no bit pattern, and one wrong pattern among them is found."""

import json

import numpy as np
import pytest
import torch

import mxref
from conformance._sweeps import obstacle, plan
from conformance._sweeps.device import _fill, sweep
from conformance._sweeps.spans import INFINITY, SIGN, Span
from tests.harness import referee_for

CHUNK = 1 << 18


def reference(op, format):
    def encode(x):
        return torch.from_numpy(mxref.encode(x.cpu().numpy(), format)).to(x.device)

    def quantize(x, tensor_scale=None):
        given = {} if tensor_scale is None else {"tensor_scale": tensor_scale.item()}
        mx = mxref.quantize(x.cpu().numpy(), format, **given)
        data = mxref.pack(mx.codes, "e2m1") if "fp4" in format else mx.codes
        return torch.from_numpy(data).to(x.device), torch.from_numpy(mx.scales).to(x.device)

    return encode if op == "encode" else quantize


def bits(value):
    return int(np.float32(value).view(np.uint32))


def run_around(function, device, referee, which, pattern):
    """Run a sweep's lanes and filler over a short span that holds `pattern`."""
    params = plan(referee)[which].params
    magnitude = pattern % SIGN
    whole = next(
        span
        for span in params["spans"]
        if span.start <= magnitude < span.stop and (which == 1 or span.negative == (pattern >= SIGN))
    )
    reach = CHUNK * len(whole.lanes) // 64
    start, stop = max(whole.start, magnitude - reach), min(whole.stop, magnitude + reach)
    span = Span(start, stop, whole.negative, whole.lanes, whole.filler)
    compared, suspects = sweep(function, device, {**params, "spans": [span]}, 0)
    assert compared == stop - start
    return suspects


def covered(spans):
    """The runs of magnitudes in these spans, which must not overlap, joined."""
    runs = []
    for span in sorted(spans, key=lambda span: span.start):
        if runs and runs[-1][1] == span.start:
            runs[-1][1] = span.stop
        else:
            runs.append([span.start, span.stop])
    return runs


@pytest.mark.parametrize("format", mxref.FORMATS)
def test_a_quantizer_meets_every_pattern_as_an_element_and_every_magnitude_as_amax(format):
    elements, amax = (each.params["spans"] for each in plan(referee_for("quantize", format)))
    for negative in (False, True):
        assert covered(span for span in elements if span.negative == negative) == [[0, SIGN]]
    assert covered(amax) == [[0, SIGN]]
    block = mxref.get_format(format).block_size
    assert len({(span.lanes, span.negative) for span in amax}) == 2 * block
    assert max(span.blocks for span in (*elements, *amax)) * block <= 1 << 29


@pytest.mark.parametrize(
    ("element", "finite", "stop"), [("e4m3", False, SIGN), ("e2m1", False, INFINITY + 1), ("e4m3", True, INFINITY)]
)
def test_an_encoder_meets_every_pattern_that_has_a_code(element, finite, stop):
    (only,) = plan(referee_for("encode", element, finite=finite))
    for negative in (False, True):
        assert covered(span for span in only.params["spans"] if span.negative == negative) == [[0, stop]]


def test_blocks_hold_their_span_in_order_beside_the_filler():
    span = Span(SIGN - 40, SIGN, True, range(1, 32), filler=7)
    made = _fill(span, torch.arange(span.blocks, dtype=torch.int32), 32).numpy().view(np.uint32)
    assert made[:, 0].tolist() == [7, 7]
    assert made[:, 1:].ravel().tolist() == [*range(2**32 - 40, 2**32), *[2**32 - 1] * 22]


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e5m2", "mxint8", "nvfp4"])
@pytest.mark.parametrize("which", [0, 1])
def test_the_reference_passes_around_ties_and_the_ends_of_the_range(format, which, device):
    referee = referee_for("quantize", format, exact=True)
    for pattern in (0, bits(-1.25), bits(4), INFINITY - 1, INFINITY, 2**32 - 1):
        assert run_around(reference("quantize", format), device, referee, which, pattern) == []


@pytest.mark.parametrize("pattern", [1, bits(0.3) + 12345, bits(-2.5), bits(-1e30), INFINITY - 1])
def test_one_wrong_code_of_an_encoder_is_found(pattern, device):
    right = reference("encode", "e4m3")

    def wrong(x):
        return right(x) ^ (x.view(torch.int32) == int(np.uint32(pattern).view(np.int32))).to(torch.uint8) * 2

    (case,) = run_around(wrong, device, referee_for("encode", "e4m3", exact=True), 0, pattern)
    assert pattern in case.arrays["x"].view(np.uint32)


@pytest.mark.parametrize(("which", "output"), [(0, 0), (1, 0), (1, 1)])
def test_one_wrong_block_of_a_quantizer_is_found(which, output, device):
    right, pattern = reference("quantize", "mxfp6_e2m3"), bits(1.3) + 777

    def wrong(x):
        outputs = list(right(x))
        hit = x.abs().view(torch.int32) == pattern
        outputs[output] ^= (hit.view(len(x), -1, 32).any(-1) if output else hit).to(torch.uint8)
        return outputs

    (case,) = run_around(wrong, device, referee_for("quantize", "mxfp6_e2m3", scale_rule="floor"), which, pattern)
    assert pattern in np.abs(case.arrays["x"]).view(np.uint32)


def test_a_result_that_never_changes_is_found(device):
    def constant(x):
        return torch.full_like(x, 0x38, dtype=torch.uint8)

    referee = referee_for("encode", "e4m3", exact=True)
    assert run_around(constant, device, referee, 0, bits(1.0)) == []
    assert run_around(constant, device, referee, 0, bits(1.0625))


def test_a_fault_that_no_small_case_shows_is_not_lost(device):
    right = reference("encode", "e4m3")

    def wrong_far_in(x):
        codes = right(x)
        codes.view(-1)[100_000:100_001] ^= 1
        return codes

    with pytest.raises(RuntimeError, match="depends on the size"):
        run_around(wrong_far_in, device, referee_for("encode", "e4m3", exact=True), 0, bits(1.0))


def test_a_subject_that_cannot_be_swept_says_why():
    referee = referee_for("quantize", "mxfp4", dtypes="bfloat16")
    assert plan(referee) == []
    assert obstacle(referee.operation) == "it takes no float32"


@pytest.mark.slow
def test_the_command_finds_and_shrinks_a_single_wrong_pattern(tmp_path, warm_mxcheck):
    needle = 0x03456789
    (tmp_path / "needle.py").write_text(
        "import torch, conformance\n"
        "@conformance.subject('encode', 'e5m2', dtypes='float32', strided=False)\n"
        "def needle(x):\n"
        "    codes = x.to(torch.float8_e5m2).view(torch.uint8)\n"
        f"    return codes.masked_fill_(x.view(torch.int32) == {needle}, 5)\n"
    )
    arguments = ["run", tmp_path / "needle.py", "--level", "exhaustive", "--shard", "1/400", "--out", tmp_path]
    assert warm_mxcheck(*arguments, cwd=tmp_path).returncode == 1
    (subject,) = json.loads((tmp_path / "results.json").read_text())["subjects"]
    (finding,) = subject["findings"]
    assert np.load(tmp_path / finding["case"])["x"].view(np.uint32).tolist() == [[needle]]
