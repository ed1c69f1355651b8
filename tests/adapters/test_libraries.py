"""Real libraries through `mxcheck run`. A fault is demanded only of the versions that are known to have it."""

import importlib.util
from dataclasses import dataclass, field

import pytest
import torch

from conformance.adapters import get_adapter
from tests.engine.driving import by_name, results_in
from tools.compatibility.exact import witness

ON_GPU = torch.cuda.is_available()
WIRING = {"wrong-count", "wrong-dtype", "wrong-shape", "outputs-swapped", "nibbles-swapped", "exception", "crash"}
TOKENSPEED = ("1.0.0.post20260510",)


@dataclass(frozen=True)
class Known:
    """What these versions of a library do. With no `causes` the subject passes.

    Any other finding must hold in exact arithmetic too, unless the faults are too `tangled` to be told apart.
    """

    target: str
    versions: tuple[str, ...]
    causes: set[str] = field(default_factory=set)
    dialect: dict[str, str] = field(default_factory=dict)
    tangled: bool = False
    gpu: bool | None = None


KNOWN = [
    Known("ml_dtypes:to_e2m1", ("0.6.", "0.7.")),
    Known("ml_dtypes:to_e4m3", ("0.6.", "0.7."), dialect={"saturate": "false"}),
    Known("ml_dtypes:from_e8m0", ("0.6.", "0.7.")),
    Known("torch:to_e8m0", ("2.11.", "2.13.")),
    Known("torch:from_e4m3", ("2.11.", "2.13.")),
    Known("torch:scaled_mm_fp8_row", ("2.13.",), gpu=False),
    Known("gguf:quantize", ("0.19.",), {"ties-toward-zero", "scale-wraps", "scale-float-log2", "nan-lost"}),
    Known("gguf:dequantize", ("0.19.",), {"scale-nan-as-number"}),
    Known("torchao:to_mx_mxfp4_floor", ("0.18.",), {"scale-zero-misread"}, {"scale_rule": "floor"}),
    Known("torchao:to_mx_mxfp4_rceil", ("0.18.",), {"scale-float-log2"}),
    Known("torchao:nvfp4_quantize_own_tensor_scale", ("0.18.",), {"zero-block-nan"}),
    Known("torchao:nvfp4_quantize", ("0.18.",), dialect={"zero_block_scale": "8"}),
    Known("torchao:nvfp4_dequantize", ("0.18.",)),
    Known("torchao:to_dtype_mxfp6_e3m2", ("0.18.",)),
    Known("torchao:to_blocked", ("0.18.",)),
    Known("torchao:float8_from_hp_row", ("0.18.",), {"zero-block-nan", "narrow-scale"}, {"scale_rule": "ratio"}),
    Known("torchao:float8_dequantize_128x128", ("0.18.",)),
    Known("torchao:int4_from_hp_asymmetric_float32", ("0.18.",), dialect={"zero_point_added": "after"}),
    Known("torchao:int4_dequantize_asymmetric_bfloat16", ("0.18.",)),
    Known("triton:to_e4m3", ("3.6.", "3.7."), {"carry-lost"}, tangled=True, gpu=False),
    Known("triton:to_e4m3", ("3.6.",), dialect={"saturate": "true"}, gpu=True),
    Known("triton:dot_scaled_mxfp4_mxfp4", ("3.6.",), {"scale-zero-as-zero"}, gpu=True),
    Known("compressed-tensors:compress_mxfp4", ("0.21.",), {"nan-lost"}),
    Known("compressed-tensors:decompress_mxfp4", ("0.21.",), {"scale-nan-as-number"}),
    Known("modelopt:quantize_nvfp4", ("0.49.",), dialect={"nvfp4_order": "modelopt_0.49"}, gpu=False),
    Known("modelopt:dequantize_nvfp4", ("0.49.",)),
    Known("modelopt:quantize_mxfp4", ("0.49.",), {"ties-toward-zero", "nan-lost"}),
    Known("mlx:quantize_mxfp8", ("0.32.",), {"inf-lost"}),
    Known("mlx:dequantize_mxfp4", ("0.32.",), {"narrow-scale"}),
    Known("transformers:dequantize", ("5.17.", "5.27."), {"scale-nan-as-number"}),
    Known("triton_kernels:downcast_mxfp4_round_down", TOKENSPEED, {"nan-lost"}),
    Known("triton_kernels:upcast_mxfp4", TOKENSPEED, {"scale-zero-as-zero", "narrow-scale"}),
    Known("triton_kernels:upcast_mxfp8_e5m2", TOKENSPEED, {"narrow-scale"}, tangled=True, gpu=True),
    Known("triton_kernels:hopper_value_mma3", TOKENSPEED),
    Known("triton_kernels:cdna4_scale", TOKENSPEED),
    Known("humming:layer_batch_invariant", ("0.1.21",), {"scale-zero-as-zero"}, gpu=True),
]


@pytest.fixture
def run(warm_mxcheck, tmp_path):
    def exit_code_and_subjects(*targets):
        done = warm_mxcheck("run", *targets, "--level", "quick", "--jobs", 1, "--out", tmp_path, cwd=tmp_path)
        assert (tmp_path / "results.json").exists(), done.stderr
        return done.returncode, by_name(results_in(tmp_path))

    return exit_code_and_subjects


def of_adapter(name):
    return [known for known in KNOWN if known.target.startswith(f"{name}:") and known.gpu in (None, ON_GPU)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.gpu] * get_adapter(name).needs_gpu)
        for name in dict.fromkeys(known.target.partition(":")[0] for known in KNOWN)
    ],
)
def test_a_library_shows_its_known_faults_and_no_false_one(name, run, tmp_path):
    if missing := get_adapter(name).missing():
        pytest.skip(f"{', '.join(missing)} is not installed")
    _, subjects = run(*(known.target for known in of_adapter(name)))
    for known in of_adapter(name):
        subject = subjects[known.target.partition(":")[2]]
        findings = {finding["cause"]: finding for finding in subject["findings"]}
        assert subject["verdict"] in ("pass", "fail") and subject["cases"], known.target
        assert not findings.keys() & WIRING, known.target
        if not subject["library"]["version"].startswith(known.versions):
            continue
        assert findings.keys() >= known.causes and bool(findings) == bool(known.causes), known.target
        assert subject["dialect"].items() >= known.dialect.items(), known.target
        for cause in known.causes if known.tangled else findings:
            assert witness(subject, findings[cause], tmp_path), (known.target, cause)
        for cause in known.causes:
            assert findings[cause]["shape"][0] == 1, (known.target, cause)
            assert subject["op"] == "gemm" or findings[cause]["shape"][1] <= 32, (known.target, cause)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() >= (10, 0), reason="this GPU has block scaling")
def test_a_device_that_refuses_scaled_mm_is_unsupported_and_no_pass(run):
    code, subjects = run("torch:scaled_mm_mxfp4")
    assert code == 2
    assert subjects["scaled_mm_mxfp4"]["verdict"] == "unsupported"
    assert ("sm100" if ON_GPU else "only on GPUs") in subjects["scaled_mm_mxfp4"]["reason"]


@pytest.mark.skipif(importlib.util.find_spec("tilelang") is None, reason="tilelang is not installed")
def test_the_tilelang_example_passes(run, request):
    code, subjects = run(request.config.rootpath / "examples" / "tilelang_unpack.py")
    assert (code, subjects["unpack"]["verdict"]) == (0, "pass")
