import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxref
from conformance._core.errors import InputError
from conformance._explain.parsing import parse_number, words
from tests.files.test_bad_files import seeded
from tests.files.writers import mxcheck


def explain(capsys, *arguments):
    code, printed = mxcheck(capsys, "explain", *arguments)
    assert code == 0, printed
    return [" ".join(line.split()) for line in printed.splitlines()]


def test_the_steps_and_the_rules(capsys):
    lines = explain(capsys, "MXFP4", "-6.5,", "0x1p-2 1.25")
    for line in (
        "1. The largest magnitude is 6.5 = 1.625 × 2^2.",
        "2. The scale's exponent, by rule floor, is 2 - 2 = 0: scale byte 127 (0x7F) = 1.",
        "-6.5 -6.5 -6 0x0F 1 11 1 -6 0.5 saturated",
        "1.25 1.25 1 0x02 0 01 0 1 -0.25 tie between 1 and 1.5: to the even code",
        "4. The elements' bytes, least significant bits first: 0f 02",
        "even from 1.75 × 2^n 127 0.5 -6 0 1",
        "round_up above 1.5 × 2^n 128 0.5 -6 0 1",
    ):
        assert line in lines


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("mxfp4 1 -nan", "scale byte 255"),
        ("e4m3:128x128:float32 1 2.5", "a/448 = 0.0055803573, rounded to float32"),
        ("uint4:1x2:float16:zero_point 0.5 0 -1 2", "the element that stands for 0, is 5."),
        ("e2m1:1x16:e4m3 1 2", "torchao a/6, x·(1/s) 43"),
        ("e4m3fnuz:row:e8m0 300", "by rule floor, is 8 - 7 = 1"),
        ("mxfp4 -inf", "scale byte 255"),
        ("mxfp4 0 -0", "all zero: scale byte 0"),
        ("mxfp4 2^-130", "= -132, clamped to -127: scale byte 0"),
        ("mxfp4 (2**(-3),0)", "0.125 = 1 × 2^-3"),
        ("mxfp4 1e39", "In float32, 1e39 is Inf."),
        ("mxfp4 6.99 --dtype bf16 --scale-rule EVEN", "2 - 2 + 1 = 1: scale byte 128"),
        ("mxfp4 --scale-rule=1.25 5", "scale byte 128"),
        ("mxint8 -1.999", "-1.984375 0x81"),
        ("nvfp4 2.625 --tensor-scale 2^-10", "a/(6·g) = 448, rounded to e4m3: scale byte 126"),
        ("nvfp4 1 " + "0 " * 16 + "1e-9 --nvfp4-order torchao", "(in this order: at least 2^-6): scale byte 8"),
        ("e4m3 1.97", "0x40 0 1000 000 2"),
        ("e8m0 3", "tie between 2 and 4: up"),
        ("mxfp8 " + "1 " * 32 + "500", "Block 1: values 32 to 32"),
    ],
)
def test_special_blocks(capsys, arguments, phrase):
    assert phrase in "\n".join(explain(capsys, *arguments.split()))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*mxref.FORMATS, *mxref.ELEMENTS])
@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_every_format_on_awkward_values(capsys, name, dtype):
    for values in ("0", "-0,5e-324", "1e308,-1", "65504,-65504,1e-7", "-inf", "-8,-7.5,-128,127.5"):
        assert len(explain(capsys, name, values, "--dtype", dtype)) >= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mxfp5 1", "expected one of mxfp4"),
        ("mxfp4 six", "'six' is not a number"),
        ("mxfp4 ,", "at least one number"),
        ("mxfp4 1 --rule even", "no such option: --rule"),
        ("mxfp4 1 --scale-rule best", "expected one of floor"),
        ("mxfp4 1 --dtype int8", "--dtype: expected"),
        ("mxfp4 1 --tensor-scale 2", "only nvfp4"),
        ("nvfp4 1 --tensor-scale 0", "positive"),
        ("e2m1 nan", "no code"),
    ],
)
def test_bad_input_exits_2(capsys, arguments, message):
    code, printed = mxcheck(capsys, "explain", *arguments.split())
    assert (code, message in printed) == (2, True)


@seeded
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=4), st.sampled_from([" ", ",", ", ", "\r\n", ";"]))
def test_every_spelling_of_a_float_reads_back(values, separator):
    for spell in (repr, float.hex, lambda value: value.hex().upper(), "{:+.17E}".format):
        parsed = [parse_number(word) for word in words([f"[{separator.join(map(spell, values))}]"])]
        assert [value.hex() for value in parsed] == [value.hex() for value in values]


@pytest.mark.slow
@seeded
@given(st.text("0123456789xXpPeEf.+-^*_nai٣") | st.from_regex(r"(2\^|0x1p|1e)-?[0-9]{1,30}", fullmatch=True))
def test_any_word_is_a_number_or_an_error(word):
    try:
        assert isinstance(parse_number(word, narrowed_later=True), float)
    except InputError as error:
        assert "is not a number" in str(error)


def test_a_decimal_is_rounded_once():
    just_past_a_tie = "1.000000059604644775390625000000001"
    assert np.float32(parse_number(just_past_a_tie, narrowed_later=True)) == 1 + 2.0**-23
    assert math.copysign(1, parse_number("−0")) == -1


@pytest.mark.slow
def test_no_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "conformance", "explain", "mxfp4", "6", "0.25", "1.25"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"mxref", "torch", "triton", "hypothesis"} == {"mxref"}


@pytest.mark.parametrize(("values", "is_doubtful"), [("6 0,25", True), ("1,000,000", True), ("6,0,25", False)])
def test_a_comma_that_may_be_part_of_a_number_gets_a_word(capsys, values, is_doubtful):
    assert ("is read as" in explain(capsys, "mxfp4", *values.split())[0]) == is_doubtful
