"""`mxcheck vectors`: what is exported, what is accepted back, and what is refused."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mxref
from conformance._core.errors import InputError
from conformance._files.vectors.exporting import export
from conformance._files.vectors.reading import read_outputs, read_vectors
from conformance._files.vectors.spec import Spec, width
from conformance._files.vectors.verifying import results_of
from conformance.cli import main
from tests.ops.kernels import quantizer, rounding

HERE = Path(__file__).parent
SAMPLE = (HERE / "vectors_version1.txt").read_text(encoding="utf-8")
SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)


@functools.cache
def exported(op, format, dtype=None, level="quick", **choices):
    return export(Spec.of(op, format, dtype, choices), level, 0)[0]


def table(text):
    return np.array([[int(word, 16) for word in line.split()] for line in text.splitlines() if line[0] != "/"])


def lines_of(words):
    return [" ".join(f"{word:x}" for word in row) for row in words.tolist()]


def judged(text, outputs, **keywords):
    vectors = read_vectors(text, "vectors")
    return results_of(vectors, read_outputs(outputs, "outputs", vectors), "mine", keywords, "").as_json()["subjects"][0]


@pytest.fixture
def mxcheck(monkeypatch, tmp_path, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mxcheck", "vectors", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, " ".join("".join(capsys.readouterr()).split())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "format", "dtype", "level"),
    [
        *(("quantize", format, "bfloat16", "quick") for format in mxref.FORMATS),
        *(("dequantize", format, "float16", "quick") for format in mxref.FORMATS),
        *((op, element, "float32", "quick") for element in mxref.ELEMENTS for op in ("encode", "decode")),
        *(("swizzle", layout, None, "quick") for layout in mxref.LAYOUTS),
        ("quantize", "nvfp4", "float32", "standard"),
        ("dequantize", "nvfp4", "float32", "standard"),
        ("encode", "e4m3", "float16", "standard"),
    ],
)
def test_the_exported_bits_pass_exactly(op, format, dtype, level):
    text = exported(op, format, dtype, level)
    subject = judged(text, text, exact=True)
    assert (subject["verdict"], subject["cases"]) == ("pass", text.count("\n") - text.count("//"))


def test_a_choice_changes_the_bits_and_is_enforced():
    even, floor = exported("quantize", "mxfp4", scale_rule="even"), table(exported("quantize", "mxfp4"))
    assert "// scale_rule: even\n" in even
    (finding,) = judged(even, "\n".join(lines_of(floor[:, 32:])))["findings"]
    assert finding["cause"] == "scale-rule"
    free = judged(exported("quantize", "mxfp4"), "\n".join(lines_of(table(even)[:, 32:])))
    assert (free["verdict"], free["dialect"]["scale_rule"]) == ("pass", "even")


def test_version_1_still_opens():
    assert judged(SAMPLE, SAMPLE, exact=True)["verdict"] == "pass"
    assert table(SAMPLE)[2, 32:38].tolist() == [0x7F, 7, 0, 2, 4, 6]


def test_a_fault_is_named_with_its_line(mxcheck):
    assert mxcheck("export", "Quantize", "MXFP4", "--level", "quick", "--out", "v.txt")[0] == 0
    x = table(Path("v.txt").read_text())[:, :32].astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        data, scales = quantizer("mxfp4", encode=rounding("nearest_away"))(x)
    lines = lines_of(np.concatenate([scales, mxref.unpack(data, "e2m1")], axis=1))
    Path("o.txt").write_bytes(("\ufeff# mine\r\n\r\n" + "\r\n".join(lines).upper()).encode())
    code, said = mxcheck("verify", "v.txt", "o.txt", "--out", "out")
    assert code == 1 and "Ties round away from zero." in said and "vector 2, on line 5" in said
    assert json.loads(Path("out/results.json").read_text())["subjects"][0]["findings"][0]["cause"] == "ties-away"
    assert "ties-away" in Path("out/report.html").read_text(encoding="utf-8")
    assert mxcheck("verify", "v.txt", "o.txt", "--declare", "rounding=nearest_away")[0] == 0


def test_a_swizzle_is_traced_from_its_vectors():
    text = exported("swizzle", "blackwell_scale")
    plain = table(text)[:, : 131 * 5].reshape(-1, 131, 5)
    wrong = np.pad(plain, ((0, 0), (0, 125), (0, 3))).reshape(-1, 2, 4, 32, 2, 4).transpose(0, 1, 4, 3, 5, 2)
    (finding,) = judged(text, "\n".join(lines_of(wrong.reshape(len(plain), -1))))["findings"]
    assert finding["cause"] == "index-bits-permuted"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_program_in_the_docs(mxcheck):
    page = (HERE.parents[1] / "docs/vectors.md").read_text(encoding="utf-8")
    Path("encode.c").write_text(page.split("```c\n")[1].split("```")[0])
    subprocess.run(["cc", "-o", "encode", "encode.c", "-lm"], check=True)
    assert mxcheck("export", "encode", "e2m1", "--out", "e2m1.txt")[0] == 0
    with open("e2m1.txt") as source, open("mine.txt", "w") as sink:
        subprocess.run(["./encode"], stdin=source, stdout=sink, check=True)
    code, said = mxcheck("verify", "e2m1.txt", "mine.txt")
    assert code == 1 and "ties-away" in said and "1 finding" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "gemm", "mxfp4"], "op: unknown name 'gemm'; expected one of encode"),
        (["export", "quantize", "mxfp4", "--dtype", "int8"], "dtype: unknown dtype"),
        (["export", "decode", "e2m1", "--scale-rule", "even"], "scale_rule: not a keyword"),
        (["export", "decode", "e2m1", "--level", "all"], "level: unknown name"),
        (["verify", "absent.txt", "absent.txt"], "cannot read absent.txt"),
        (["verify", __file__, __file__], "is not a file of vectors"),
        (["verify", HERE / "vectors_version1.txt", __file__, "--declare", "even"], "--declare: expected"),
        (["verify", HERE / "vectors_version1.txt", __file__, "--declare", "colour=red"], "--declare: expected"),
        (["verify", HERE / "vectors_version1.txt", __file__, "--declare", "scale_rule=red"], "--declare: scale_rule"),
    ],
)
def test_bad_arguments_exit_2(mxcheck, arguments, message):
    code, said = mxcheck(*arguments)
    assert code == 2 and message in said and not list(Path().iterdir())


RIGHT = lines_of(table(SAMPLE)[:, 32:])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "holds no outputs"),
        (RIGHT[:-1], "has outputs for 3 vectors; expected 4"),
        (["scale codes", *RIGHT], "line 1: 'scale' is not a hexadecimal word"),
        ([RIGHT[0], "", RIGHT[1] + " 0", *RIGHT[2:]], "line 3 has 34 words; expected 33"),
        ([RIGHT[0][:-1] + "10", *RIGHT[1:]], "line 1: 10 does not fit the 4 bits of codes"),
        ([*RIGHT[:3], "xx" + RIGHT[3][2:]], "line 4: 'xx' has unknown"),
        (["-1" + RIGHT[0][2:], *RIGHT[1:]], "'-1' is not a hexadecimal word"),
        ([line.replace(" ", "") for line in RIGHT], "wider than 32 bits"),
        (" ".join(RIGHT).split()[:-1], "one word a line, 131 in all; expected 132"),
        (lines_of(table(SAMPLE)[::-1]), "line 1 does not start with the inputs of vector 0"),
    ],
)
def test_bad_outputs_are_refused(lines, message):
    with pytest.raises(InputError, match=message):
        judged(SAMPLE, "\n".join(lines))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vectors 1", "vectors 2", "version 2, and this mxcheck reads version 1"),
        ("vectors: 4", "vectors: 5", "has 4 vectors, and its header says 5"),
        ("// dtype: bfloat16\n", "", "no line '// dtype: ...'"),
        ("bfloat16", "float32", r"inputs should be x\[32\]:32"),
        ("mxfp4", "mxfp3", "in the header, format: unknown name"),
    ],
)
def test_bad_vectors_are_refused(old, new, message):
    with pytest.raises(InputError, match=message):
        read_vectors(SAMPLE.replace(old, new), "vectors")


@SEEDED
@given(data=st.data())
def test_any_spelling_reads_the_same(data):
    vectors = read_vectors(SAMPLE.upper(), "vectors")
    words = np.random.default_rng(data.draw(st.integers(0, 99))).integers(0, 16, (4, width(vectors.spec.fields[1])))
    spelling = data.draw(st.sampled_from(["{:x}", "{:02X}", "0x{:x}", "0X{:08X}", '"{:x}"', "0_{:x}"]))
    gap = data.draw(st.sampled_from([" ", "\t", ", ", ";", "\n", " \xa0"]))
    noise = st.sampled_from(["\n", "\n\n", " // 12 34\n", "\n# 7f\n", " ,\n \t\n"])
    text = data.draw(noise) + "".join(gap.join(map(spelling.format, row)) + data.draw(noise) for row in words.tolist())
    assert np.array_equal(read_outputs(text, "outputs", vectors).values, words)


@SEEDED
@given(
    at=st.integers(0, len(SAMPLE)),
    cut=st.integers(0, 40),
    junk=st.text(max_size=12) | st.text("0123456789abcdef \n", max_size=12),
)
def test_damage_gives_an_answer_or_a_clear_error(at, cut, junk):
    damaged = SAMPLE[:at] + junk + SAMPLE[at + cut :]
    try:
        vectors = read_vectors(damaged, "the file")
        outputs = read_outputs(damaged, "the file", vectors)
    except InputError as error:
        assert str(error).startswith("the file")
    else:
        assert outputs.values.shape == (4, 33) and outputs.values[:, 1:].max() < 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "format", "dtype"),
    [
        ("dequantize", "e4m3:1x128:float32", "bfloat16"),
        ("dequantize", "e2m1:16x16:e4m3:tensor_scale", "float32"),
        ("dequantize", "int8:tensor:bfloat16", "float16"),
        ("dequantize", "uint4:row:float16:zero_point", "float16"),
        ("decode", "e4m3fnuz", "float32"),
        ("swizzle", "gptq_v1_zeros", None),
        ("swizzle", "marlin_value", None),
        ("swizzle", "marlin_scale", "bfloat16"),
    ],
)
def test_vectors_of_a_spelled_format_pass_and_a_changed_one_is_found(op, format, dtype):
    text = exported(op, format, dtype)
    assert judged(text, text, exact=True)["verdict"] == "pass"
    words = table(text)
    size = width(Spec.of(op, format, dtype, {}).fields[1])
    outputs = words[:, -size:]
    last = outputs[:, -1].astype(f"u{np.dtype(dtype or 'u1').itemsize}").view(dtype or "u1")
    index = 1 if op == "swizzle" else np.flatnonzero(np.isfinite(last) & (last > 0))[1]
    outputs[index, -1] ^= 4
    findings = judged(text, "\n".join(lines_of(outputs)), exact=True)["findings"]
    assert f"First seen in vector {index}," in findings[0]["pattern"][0]
