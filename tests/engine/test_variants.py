"""Every declared variant and every autotune configuration is checked."""

import subprocess
import sys

import pytest

import conformance
import reports
from conformance._files.known import Known
from conformance._files.saved import load_case
from tests.engine.driving import causes, environment, exit_code

slow = pytest.mark.slow
FEW = "strided=False, dtypes='float16', finite=True"
TACTICS = f"""
@subject({FEW}, variants={{{{"tactic": range({{}}), "backend": [quantize]}}}})
def mine(x, tactic, backend):
    if {{}}:
        raise NotImplementedError
    return backend(x, ties_away={{}})
"""


def autotuned(configs, prune="None"):
    return f"from tuned import tuned\nsubject({FEW})(tuned(*{configs}, prune={prune}))\n"


def config(block, fault, stages=1):
    return f"_copy[BLOCK={block}, FAULT={fault}, num_warps=4, num_stages={stages}]"


def run_script(finding):
    return subprocess.run([sys.executable, "-c", finding["script"]], env=environment(), capture_output=True).stderr


@slow
def test_a_fault_in_the_second_configuration_is_named_and_pinned(check, replay, tmp_path):
    results = check(autotuned([(1024, 0, 1), (1024, 1, 1), (512, 0, 1), (512, 1, 1)]))
    [finding] = results["subjects"][0]["findings"]
    assert finding["failing_variants"] == [config(1024, 1), config(512, 1)]
    assert finding["passing_variants"] == [config(1024, 0), config(512, 0)]
    assert "Fails with" in reports.render_html(results)
    saved = load_case(tmp_path / "out" / finding["case"])
    assert causes(replay(saved, tmp_path / "mine.py", "mine")) == [finding["cause"]]
    assert b"AssertionError: at" in run_script(finding)


@slow
def test_pruned_and_unfit_configurations_are_counted_and_left_out(check):
    prune = "lambda configs, *_, **__: [each for each in configs if not each.kwargs['FAULT']]"
    [record] = check(autotuned([(1, 0, 1), (1024, 1, 1), (1024, 0, 1), (512, 0, 1)], prune))["subjects"]
    assert record["verdict"] == "pass"
    [note] = [note for note in record["notes"] if "configurations" in note]
    assert note.startswith("2 of 4 configurations ran") and note.endswith("Left out: 1 pruned, 1 unfit.")


@slow
def test_a_configuration_that_small_shapes_prune_is_checked_on_the_others(check):
    prune = "lambda configs, given, **_: configs[: 1 + (given['count'] > 300)]"
    [finding] = check(autotuned([(1024, 0, 1), (256, 2, 1)], prune))["subjects"][0]["findings"]
    assert finding["variant"] == config(256, 2)


@slow
def test_many_variants_each_get_a_few_cases_with_any_number_of_workers(check):
    source = TACTICS.format(30, False, "tactic == 21")
    [alone], [shared] = (check(source, jobs=jobs)["subjects"] for jobs in (1, 2))
    [finding] = alone["findings"]
    assert (finding["cause"], finding["failing_variants"]) == ("ties-away", ["tactic=21, backend=quantize"])
    assert len(finding["passing_variants"]) == 29
    counts = sorted(alone["coverage"]["variants"].values())
    assert len(counts) == 30 and 2 <= counts[0] <= counts[-2] <= 8
    assert (shared["findings"], shared["coverage"]["variants"]) == (alone["findings"], alone["coverage"]["variants"])
    assert b"AssertionError: at" in run_script(finding)


@slow
def test_a_case_is_judged_if_any_variant_takes_it(check):
    [record] = check(TACTICS.format(3, "tactic == 2 or (tactic == 0) == (len(x) > 3)", False))["subjects"]
    assert record["verdict"] == "pass"
    assert any(note.endswith("Left out: 1 refused.") for note in record["notes"])


@slow
def test_variants_may_differ_in_dialect(check):
    source = """
import conformance, mxref
@conformance.subject("quantize", "mxfp8", arrays="numpy", strided=False, variants={"rule": ["floor", "ceil"]})
def mine(x, rule):
    mx = mxref.quantize(x, "mxfp8", scale_rule=rule)
    return mx.codes, mx.scales
"""
    assert check(source)["subjects"][0]["verdict"] == "pass"


@slow
def test_a_known_finding_does_not_cover_another_variant(check, tmp_path):
    [finding] = check(TACTICS.format(3, False, "tactic == 1"))["subjects"][0]["findings"]
    known = (Known("mine", "ties-away", "later", load_case(tmp_path / "out" / finding["case"])),)
    assert exit_code(check(TACTICS.format(3, False, "tactic == 1"), known=known)) == 0
    assert exit_code(check(TACTICS.format(3, False, "tactic >= 1"), known=known)) == 1


@slow
def test_fuzzing_reaches_other_variants(check):
    results = check(TACTICS.format(2, False, "tactic == 1"), level="standard", fuzz_seconds=1)
    assert causes(results["subjects"][0]) == ["ties-away"]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ([1, 2], "expected a dict"),
        ({"tactic": 8}, "expected a list of values for tactic"),
        ({"backend": "cutlass"}, "expected a list of values"),
        ({"tactic": []}, "at least one value"),
        ({"a b": [1]}, "keyword argument"),
        ({"tactic": range(10**12)}, "limit of 4096"),
    ],
)
def test_a_bad_declaration_is_named(variants, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conformance.subject("quantize", "mxfp4", variants=variants)


@slow
def test_every_variant_gets_a_shape_that_was_asked_for(check):
    source = TACTICS.format(9, False, "tactic == 7 and x.shape == (211, 96)")
    [finding] = check(source, shapes=({"rows": 211, "k": 96},))["subjects"][0]["findings"]
    assert finding["variant"].startswith("tactic=7")
