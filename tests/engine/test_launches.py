"""Side streams and CUDA graphs: the engine's part with a pretended GPU, and the whole on a real one."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import mxref
from conformance._engine.revisiting import replay
from conformance._files.saved import SavedCase
from conformance._worker.messages import Reply
from tests.engine.driving import SUBJECTS, by_name, causes, environment, mxcheck, results_in
from tests.harness import Engine, referee_for


def encode(x):
    return mxref.encode(x, "e4m3")


def engine_on_a_gpu(launched, kind="gpu"):
    """`launched` turns the reply of each call that has a launch."""
    engine = Engine(referee_for("encode", "e4m3", level="quick", strided=False, dtypes="bfloat16"), encode)
    run = engine.caller.worker.run

    def pretending(method, name, call, *args, **kwargs):
        reply = replace(run(method, name, call, *args, **kwargs), ran_on={"kind": kind, "name": "pretended"})
        return launched(call.launch, reply) if call.launch else reply

    engine.caller.worker.run = pretending
    return engine


def stale_in(*launches):
    def launched(launch, reply):
        return replace(reply, outputs=(np.zeros_like(reply.outputs[0]),)) if launch in launches else reply

    return launched


@pytest.mark.parametrize(
    ("launched", "expected"),
    [
        (stale_in(), []),
        (stale_in("behind_other_work", "from_a_graph"), ["wrong-stream"]),
        (stale_in("beside_a_busy_default_stream"), ["wrong-stream"]),
        (stale_in("from_a_graph"), ["graph-replay"]),
        (lambda launch, reply: Reply("crash") if launch == "from_a_graph" else reply, ["graph-replay"]),
    ],
)
def test_each_launch_has_its_cause(launched, expected):
    engine = engine_on_a_gpu(launched)
    engine.schedule.run()
    engine.schedule.confirm()
    assert list(engine.findings) == expected
    for finding in engine.findings.values():
        assert (finding.failure.attempt.case.size, finding.failure.flaky, finding.passing_shapes) == (1, False, [])


def test_what_cannot_be_captured_gets_a_note():
    refusal = Reply("unsupported", message="it waits")
    engine = engine_on_a_gpu(lambda launch, reply: refusal if launch == "from_a_graph" else reply)
    engine.schedule.run()
    assert not engine.findings and not engine.collector.tally.refusals
    assert "It could not be captured in a CUDA graph: it waits" in engine.schedule.notes


@pytest.mark.parametrize(("kind", "found", "cases"), [("gpu", ["graph-replay"], 1), ("cpu", [], 0)])
def test_a_saved_case_is_launched_again_and_does_not_pass_without_a_gpu(kind, found, cases):
    engine = engine_on_a_gpu(stale_in("from_a_graph"), kind)
    replay(engine.collector, SavedCase(engine.referee.cases.wiring(), engine.referee.subject, "", "", "graph-replay"))
    assert (list(engine.findings), engine.collector.tally.cases) == (found, cases)


def run_on_the_gpu(folder, select):
    options = "--level", "quick", "--jobs", 1, "--select", select, "--out", "."
    done = mxcheck("run", SUBJECTS / "launched.py", *options, cwd=folder)
    print(done.stderr, done.stdout)
    return by_name(results_in(folder))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("launches_with_no_stream", "wrong-stream"),
        ("clears_on_the_default_stream", "wrong-stream"),
        ("keeps_a_host_value", "graph-replay"),
        ("clears_outside_the_graph", "graph-replay"),
    ],
)
def test_a_fault_that_no_plain_call_shows_is_found_and_its_script_shows_it(tmp_path, name, cause):
    subject = run_on_the_gpu(tmp_path, name)[name]
    assert causes(subject) == [cause]
    command = [sys.executable, "-c", subject["findings"][0]["script"]]
    assert "not a plain call's" in subprocess.run(command, env=environment(), capture_output=True, text=True).stderr


@pytest.mark.gpu
def test_a_failed_capture_is_a_note_and_spares_the_next_subject(tmp_path):
    subjects = run_on_the_gpu(tmp_path, "reads_a_value or breaks_the_capture or joins_its_own_stream")
    assert [subject["verdict"] for subject in subjects.values()] == ["pass"] * 3
    captured = ["could not be captured" not in " ".join(subject["notes"]) for subject in subjects.values()]
    assert captured == [False, False, True]
    assert "3 cases were also captured in a CUDA graph." in subjects["joins_its_own_stream"]["notes"]
