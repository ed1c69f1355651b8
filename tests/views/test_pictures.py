"""The pictures of real findings bear on their faults, and their captions are exact."""

import numpy as np
import pytest

import mxref
from conformance._core.causes import cause
from conformance._diagnosis.evidence import map_picture
from reports._pictures import draw_map
from tests.harness import Engine, examine, referee_for


def caption(rows, size):
    wrong = np.zeros((size, 4), bool)
    wrong[rows] = True
    return draw_map(map_picture("", wrong)).caption.partition(";")[0]


@pytest.mark.parametrize(
    ("rows", "size", "said"),
    [
        (slice(7, None, 8), 128, "7, 15, 23 and so on, every 8, to 127"),
        (slice(7, None, 8), 4096, "7, 15, 23 and so on, every 8, to 4095"),
        (slice(7, None, 8), 64, "7, 15, 23, 31, 39, 47, 55, 63"),
        (slice(129, 387), 387, "129–386"),
        (np.arange(1, 30) ** 2, 1000, "1, 841 and 27 between them"),
    ],
)
def test_a_caption_gives_the_rows_exactly(rows, size, said):
    assert caption(rows, size) == f"Wrong at row {said}"


def test_wrong_padding_is_drawn_where_it_lies():
    def pads_with_unit_scales(data):
        padded = np.pad(
            data, [(0, -size % tile) for size, tile in zip(data.shape, (128, 4), strict=True)], constant_values=127
        )
        return mxref.swizzle(padded, "blackwell_scale")

    [picture] = examine("swizzle", "blackwell_scale", pads_with_unit_scales).found["padding-nonzero"].small.pictures
    assert picture.title == "511 wrong bytes of padding" and picture.shrunk
    assert picture.cells == [".XXX", *["XXXX"] * 127]


def dequantize(data, scales, dtype):
    return mxref.dequantize(mxref.MXArray(mxref.unpack(data, "e2m1"), scales, "mxfp4")).astype(dtype)


def spoils_a_row(data, scales, dtype):
    values = dequantize(data, scales, dtype)
    values[3::8] = 5
    return values


def misreads_a_scale(data, scales, dtype):
    return dequantize(data, np.where(scales == 130, 140, scales).astype(np.uint8), dtype)


@pytest.mark.parametrize(("kernel", "blames_scales"), [(spoils_a_row, False), (misreads_a_scale, True)])
def test_scale_bytes_are_blamed_only_for_a_fault_of_theirs(kernel, blames_scales):
    for found in examine("dequantize", "mxfp4", kernel, dtypes="float32").found.values():
        labels = [picture.column_label for picture in found.large.pictures]
        assert ("scale byte" in labels, "column" in labels) == (blames_scales, True)
        assert blames_scales or "Only scale byte" not in " ".join(found.large.pattern)


def test_a_fault_of_strides_gets_only_a_map_of_places():
    engine = Engine(referee_for("dequantize", "mxfp4", dtypes="float32"), misreads_a_scale)
    engine.schedule.start()
    case = engine.referee.cases.wiring()
    outputs = (engine.caller.probe(case)[0][::-1],)
    shown = engine.referee.evidence(case, outputs, engine.mismatch(case, outputs), cause("strides-ignored", ""))
    assert [picture.title for picture in shown.pictures] == ["Wrong values"]
