"""A lone subject's cases are shared among workers, and nothing else changes."""

import numpy as np
import pytest

import mxref
from conformance._core.case import Case
from tests.engine.driving import causes
from tests.harness import Engine, referee_for

pytestmark = pytest.mark.slow

NOTES_ITS_WORKER = """
@subject()
def mine(x):
    open(f"{folder}/worker-{{os.getpid()}}", "w").close()
    {fault}
    return quantize(x, ties_away=x.dtype == torch.half)
"""
# Only a worker other than the first sees this, and only once.
RARE = """
@subject(strided=False)
def mine(x):
    data, scales = quantize(x)
    if not os.path.lexists("{folder}/first"):
        os.symlink(str(os.getpid()), "{folder}/first")
    if os.readlink("{folder}/first") != str(os.getpid()) and not os.path.exists("{folder}/done") and x.numel():
        open("{folder}/done", "w").close()
        scales += 1
    return data, scales
"""


def outcome(results):
    [record] = results["subjects"]
    findings = [(each["cause"], each["case"], each["pattern"], each["script"]) for each in record["findings"]]
    return findings, record["dialect"], record["coverage"]["dtypes"], record["coverage"]["codes"]


@pytest.mark.parametrize("fault", ["x = x.unsqueeze_(0)[0] if len(x) == 5 else x", "len(x) == 5 and os.abort()"])
def test_the_findings_are_the_same_with_any_number_of_workers(check, tmp_path, fault):
    source = NOTES_ITS_WORKER.format(folder=tmp_path, fault=fault)
    alone = outcome(check(source, seed=3))
    assert len(alone[0]) == 2
    workers = len(list(tmp_path.glob("worker-*")))
    assert outcome(check(source, seed=3, jobs=3)) == alone
    assert len(list(tmp_path.glob("worker-*"))) > 2 * workers


def test_what_only_a_spare_worker_saw_is_not_lost(check, tmp_path):
    assert causes(check(RARE.format(folder=tmp_path), jobs=2)["subjects"][0]) == ["nondeterministic"]


def test_a_target_that_only_one_process_can_load_is_checked_alone(check, tmp_path):
    source = f"import fcntl\nlock = open('{tmp_path}/lock', 'w')\nfcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
    assert check(source + "subject(strided=False)(quantize)", jobs=2)["subjects"][0]["verdict"] == "pass"


def test_shrinking_announces_the_shapes_that_it_goes_on_to_try():
    called, foreseen = [], set()

    def quantize(x):
        called.append(x.shape)
        mx = mxref.quantize(x, "mxfp8")
        return mx.codes, mx.scales + (len(x) > 16)

    engine = Engine(referee_for("quantize", "mxfp8", scale_rule="floor"), quantize)
    engine.collector.foresee = lambda cases: foreseen.update(case.arrays["x"].shape for case in cases)
    engine.check([Case({"x": np.ones((100, 256), np.float32)})])
    # The case itself and the probes of the diagnosis are not announced.
    assert (17, 32) in called and len(set(called) - foreseen) <= 3


def test_a_spare_worker_evaluates_a_users_reference_for_itself(check):
    source = """
import conformance
@conformance.operation(inputs={"x": "float[rows, k]", "y": "float[rows, k]"}, outputs={"z": "mxfp4[rows, k]"})
def add(x, y):
    return x + y
@conformance.subject(add, dtypes="float32", strided=False, variants={"away": [False, True]})
def mine(x, y, away):
    return quantize(x + y, away)
"""
    [finding] = check(source, jobs=2)["subjects"][0]["findings"]
    assert (finding["cause"], finding["variant"]) == ("ties-away", "away=True")
