"""The fused causes that the catalogue lacks, each named from one result."""

import numpy as np
import pytest

import conformance
import mxref
from tests.fused.kernels import add_rms_norm, rms_norm, to_format

rng = np.random.default_rng(0)
X, OTHER = rng.standard_normal((2, 8, 64)).astype(np.float32)
WEIGHT, B = rng.standard_normal(64).astype(np.float32), mxref.quantize(rng.standard_normal((64, 64)), "mxfp8")
A = X.astype(np.float16)
PRODUCT, OPERANDS = mxref.gemm(A, B, np.float32), (A, None, B.codes, B.scales, WEIGHT)

cast = to_format("mxfp8")
difference = conformance.operation(inputs=dict.fromkeys("ab", "float[rows, k]"), outputs={"y": "float[rows, k]"})(
    lambda a, b: a - b
)

NORM, GEMM = ("rms_norm_quantize", "mxfp8"), ("gemm", "fp16", "mxfp8")
# The cause, the operation, its inputs, and the right and the wrong result.
BROKEN = [
    ("inputs-swapped", (difference,), (X, OTHER), X - OTHER, OTHER - X),
    ("weight-misapplied", NORM, (X, WEIGHT, 1e-6), *(rms_norm(cast)(X, w, 1e-6) for w in (WEIGHT, 1 + WEIGHT))),
    (
        "residual-not-added",
        ("add_rms_norm_quantize", "mxfp8"),
        (X, OTHER, WEIGHT, 1e-6),
        add_rms_norm(cast)(X, OTHER, WEIGHT, 1e-6),
        (*rms_norm(cast)(X, WEIGHT, 1e-6), X + OTHER),
    ),
    ("bias-dropped", GEMM, OPERANDS, PRODUCT + WEIGHT, PRODUCT),
    ("bias-misplaced", GEMM, OPERANDS, PRODUCT + WEIGHT, PRODUCT + np.tile(WEIGHT[:32], 2)),
]


def test_a_bias_before_the_tensor_scale_is_named_in_a_row_of_one_block():
    a, b = A[:, :16], mxref.quantize(OTHER[:, :16], "nvfp4")
    inputs = a, None, mxref.pack(b.codes, "e2m1"), b.scales, WEIGHT[:8], np.float32(b.tensor_scale)
    wrong = mxref.gemm(a, b, np.float32) + WEIGHT[:8] * np.float32(b.tensor_scale)
    with pytest.raises(AssertionError, match="bias-before-scale"):
        conformance.assert_conforms("gemm", "fp16", "nvfp4", inputs=inputs, result=wrong, bias=True)


@pytest.mark.parametrize(("slug", "op", "inputs", "right", "wrong"), BROKEN, ids=[entry[0] for entry in BROKEN])
def test_one_result_names_the_cause(slug, op, inputs, right, wrong):
    keywords = {"bias": True} if op == GEMM else {}
    conformance.assert_conforms(*op, inputs=inputs, result=right, **keywords)
    with pytest.raises(AssertionError, match=f"\n{slug}: ") as raised:
        conformance.assert_conforms(*op, inputs=inputs, result=wrong, **keywords)
    assert "unexplained" not in str(raised.value)
