"""How hard the properties are tried: a few seeded examples on the interpreter, and many fresh ones on a GPU."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from conformance import strategies
from tests.gpu.bridge import assert_same_bits, to_numpy

ON_GPU = torch.cuda.is_available()
ON_HOPPER = ON_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

tried = settings(
    max_examples=100 if ON_GPU else 5,
    derandomize=not ON_GPU,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def cases(op, *formats, **keywords):
    sizes = {"max_rows": 300, "max_k": 2100} if ON_GPU else {"max_rows": 40, "max_k": 200}
    return strategies.cases(op, *formats, device="cuda" if ON_GPU else "cpu", **sizes, **keywords)


def assert_identical(actual, expected):
    assert_same_bits(actual, to_numpy(expected.contiguous()))


def _with_gaps(tensor, step, before):
    wide = tensor.new_zeros((*tensor.shape[:-1], before + step * tensor.shape[-1] + 3))
    return wide[..., before : before + step * tensor.shape[-1] : step].copy_(tensor)


# Each gives the same values in other memory.
views = st.sampled_from(
    [
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: _with_gaps(tensor, step=1, before=1),
        lambda tensor: _with_gaps(tensor, step=2, before=0),
    ]
)
