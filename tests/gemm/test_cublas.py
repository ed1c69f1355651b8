from pathlib import Path

import pytest
import torch

from conformance._engine.runner import run
from conformance._engine.settings import Settings
from conformance._worker.targets import parse_target

HOPPER_MODELS = {"mm_bf16": "hopper_16bit", "scaled_mm": "hopper_fp8,promote=128", "scaled_mm_fast": "hopper_fp8"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", HOPPER_MODELS)
def test_cublas_is_identified_without_hints_and_passes(name, tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these models are Hopper's")
    target = parse_target(f"{Path(__file__).with_name('cublas_subjects.py')}:{name}")
    (subject,) = run([target], Settings(out=tmp_path)).as_json()["subjects"]
    assert (subject["verdict"], subject["findings"]) == ("pass", [])
    assert subject["dialect"]["accumulator"] == HOPPER_MODELS[name]
    assert subject["coverage"]["value_classes"]["outputs judged: model"] > 10_000
