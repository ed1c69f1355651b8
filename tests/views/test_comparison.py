"""A finding of the baseline is fixed only if its own case passed again."""

import copy

import pytest

import reports
from conformance._files.saved import load_case
from reports._comparison import compare
from reports._reading import read_results
from tests.engine.conftest import check, replay, worker  # noqa: F401
from tests.engine.driving import results_in
from tests.views.samples import finding, results, subject

KERNEL = """
@subject(dtypes="float32", {keywords})
def mine(x):
    {fault}
    return quantize(x)
"""
SPOILS_NAN = "x = x.nan_to_num(0.0, float('inf'), -float('inf'))"
GPU = {"kind": "gpu", "name": "Sample GPU"}


def states(after, before):
    return {change.finding.cause: change.state for change in compare(read_results(after), read_results(before)).changes}


@pytest.mark.slow
def test_real_runs(check, replay, tmp_path):  # noqa: F811
    def run(fault="", keywords="strided=False"):
        return check(KERNEL.format(fault=fault, keywords=keywords))

    before = run(f"{SPOILS_NAN}; assert len(x) < 2 or x.is_contiguous()", "strided=['transposed']")
    found = {each["cause"]: each for each in before["subjects"][0]["findings"]}
    assert set(found) == {"nan-lost", "exception"}
    assert states(run("typo"), before) == {"exception": "unchanged", "nan-lost": "not rechecked"}
    # Declaring that it takes no views mends nothing.
    after = run()
    assert states(after, before) == {"exception": "not rechecked", "nan-lost": "fixed"}
    on_gpu = copy.deepcopy(before)
    on_gpu["subjects"][0]["ran_on"] = GPU
    assert set(states(after, on_gpu).values()) == {"not rechecked"}

    replay(load_case(tmp_path / "out" / found["nan-lost"]["case"]), tmp_path / "mine.py", "mine")
    replayed = results_in(tmp_path / "replayed")
    assert states(replayed, before) == {"exception": "not rechecked", "nan-lost": "fixed"}
    assert "Level" not in reports.render_markdown(replayed)


@pytest.mark.parametrize(
    ("after", "state"),
    [
        (results(subject("a")), "fixed"),
        (results(subject("a"), run={"level": "quick"}), "not rechecked"),
        (results(subject("a"), run={"seed": 1}), "not rechecked"),
        (results(subject("a"), run={"command": "mxcheck replay a.npz"}), "not rechecked"),
        (results(subject("a", ran_on=GPU)), "not rechecked"),
        (results(subject("a", finished=False)), "not rechecked"),
        (results(subject("a", [finding("exception")])), "not rechecked"),
    ],
)
def test_a_baseline_that_names_no_cases_needs_the_same_run_again(after, state):
    assert states(after, results(subject("a", [finding()])))["ties-away"] == state
