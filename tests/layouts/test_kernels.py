"""The Triton swizzles against the reference, byte for byte."""

import numpy as np
import pytest
import torch

import mxgpu
import mxref
from mxgpu import _swizzle
from mxgpu._launch import Target
from mxref.layouts import Digit, Layout
from tests.layouts.test_reference import SAMPLE_NAMES, SAMPLES, nonzero_bytes, same

VIEWS = {
    "contiguous": lambda x: x[:, :144, :96].contiguous(),
    "rows 16 apart": lambda x: x[:, :130, :48],
    "rows 2 apart": lambda x: x[:, :37, :90].contiguous(),
    "odd rows": lambda x: x[:, :37, :45].contiguous(),
    "misaligned": lambda x: x[:, :40, 1:33],
    "transposed": lambda x: x[:, :48, :144].mT,
    "transposed, odd": lambda x: x[:, :35, :131].contiguous().mT,
    "every other": lambda x: x[:, ::2, ::3],
    "broadcast": lambda x: x[:1, :1, :40].expand(2, 20, 40),
}


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """Fresh memory is often zero, which would hide padding that is never written."""
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, shape, **how: empty(self, shape, **how).fill_(0x5A))


def check(plain, layout, **keywords):
    on_host = {key: value.cpu().numpy() if key == "offsets" else value for key, value in keywords.items()}
    expected = mxref.swizzle(plain.cpu().numpy(), layout, **on_host)
    same(mxgpu.swizzle(plain, layout, **keywords).cpu().numpy(), expected)
    # Nothing may come back from the padding.
    dirty = expected | ~mxref.swizzle(np.full(plain.shape, 0xFF, np.uint8), layout, **on_host)
    restored = mxgpu.unswizzle(torch.from_numpy(dirty).to(plain.device), layout, plain.shape, **keywords)
    same(restored.cpu().numpy(), plain.cpu().numpy())


def random_tensor(device, *shape):
    return torch.from_numpy(nonzero_bytes(*shape)).to(device)


@pytest.mark.parametrize("sample", [name for name in SAMPLE_NAMES if name.split("/")[0] in mxref.LAYOUTS])
def test_equals_triton_kernels_and_torchao(sample, device):
    plain = torch.from_numpy(SAMPLES[f"{sample}/plain"]).to(device)
    same(mxgpu.swizzle(plain, sample.split("/")[0]).cpu().numpy(), SAMPLES[f"{sample}/swizzled"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", mxref.LAYOUTS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_batches_along_either_axis(layout, axis, device):
    check(random_tensor(device, 2, 1, 272, 80), layout, axis=axis)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["hopper_value_mma3", "blackwell_scale"])
@pytest.mark.parametrize("view", VIEWS)
def test_views(layout, view, device):
    check(VIEWS[view](random_tensor(device, 2, 160, 160)), layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", mxref.LAYOUTS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_the_blocks_that_a_gpu_gets(layout, axis, device, monkeypatch):
    block = _swizzle._block
    monkeypatch.setattr(_swizzle, "_block", lambda layout, _, *rest: block(layout, Target("cuda", 90), *rest))
    check(random_tensor(device, 272, 144), layout, axis=axis)


@pytest.mark.slow
@pytest.mark.parametrize("layout", mxref.LAYOUTS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_groups(layout, axis, device):
    plain = random_tensor(device, 80, 6)
    offsets = torch.tensor([0, 0, 1, 33, 33, 80, 80], dtype=torch.int32, device=device)
    check(plain if axis == -1 else plain.mT.contiguous(), layout, axis=axis, offsets=offsets)


@pytest.mark.slow
def test_more_groups_than_are_read_at_once(device):
    offsets = torch.tensor([0] * 100 + [3] * 30 + [20, 21], device=device)
    plain = random_tensor(device, 21, 32)
    swizzled = mxgpu.swizzle(plain, "hopper_value_mma2", offsets=offsets)
    same(swizzled.cpu().numpy(), mxref.swizzle(plain.cpu().numpy(), "hopper_value_mma2", offsets=offsets.cpu().numpy()))


def test_further_padding(device):
    check(random_tensor(device, 20, 70), "hopper_value_mma3", pad_to=64)
    offsets = torch.tensor([0, 40, 50], device=device)
    check(random_tensor(device, 50, 8), "cdna4_scale", pad_to=(96, 24), offsets=offsets)


def test_a_new_layout_is_one_record(device):
    columns = (Digit("c", 4, 4), Digit("r", 2, 4), Digit("c", 1, 4))
    layout = Layout("mine", "e2m1", (Digit("r", 1, 2),), columns, tuple(7 * bit % 32 for bit in range(32)))
    check(random_tensor(device, 21, 40), layout)
    check(random_tensor(device, 40, 21).mT, layout, offsets=torch.tensor([0, 3, 21], device=device))


def test_misaligned_swizzled_input(device):
    plain = nonzero_bytes(128, 4)
    shifted = torch.from_numpy(np.pad(mxref.swizzle(plain, "blackwell_scale"), (1, 0))).to(device)[1:]
    same(mxgpu.unswizzle(shifted, "blackwell_scale", (128, 4)).cpu().numpy(), plain)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 4, 4), (1, 1)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_empty_and_tiny(shape, axis, device):
    check(random_tensor(device, *shape), "cdna4_scale", axis=axis)


def test_rows_more_than_2_to_31_bytes_apart(device):
    # Only the three rows are ever touched, so the host commits no more memory than that.
    plain = torch.empty((1 << 31) + 32, dtype=torch.uint8, device=device).as_strided((3, 32), (1 << 30, 1))
    plain.copy_(random_tensor(device, 3, 32))
    same(mxgpu.swizzle(plain, "cdna4_scale").cpu().numpy(), mxref.swizzle(nonzero_bytes(3, 32), "cdna4_scale"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["hopper_value_mma3", "blackwell_scale"])
def test_more_than_2_to_32_bytes(layout):
    plain = torch.empty(65536 + 128, 65536, dtype=torch.uint8, device="cuda")
    plain.view(torch.int32).random_()
    swizzled = mxgpu.swizzle(plain, layout)
    tail = mxref.swizzle(plain[-128:].cpu().numpy(), layout).ravel()
    same(swizzled.view(-1)[-tail.size :].cpu().numpy(), tail)
    assert torch.equal(mxgpu.unswizzle(swizzled, layout, plain.shape), plain)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_offsets():
    plain, offsets = random_tensor("cuda", 300, 16), torch.tensor([0, 100, 300], device="cuda")
    mxgpu.swizzle(plain, "blackwell_scale", offsets=offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        swizzled = mxgpu.swizzle(plain, "blackwell_scale", offsets=offsets)
    offsets[1] = 129
    graph.replay()
    same(swizzled.cpu().numpy(), mxref.swizzle(plain.cpu().numpy(), "blackwell_scale", offsets=[0, 129, 300]))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_bytes_both_ways():
    def there_and_back():
        swizzled = mxgpu.swizzle(plain, "hopper_value_mma3", axis=-2)
        # A copy in row-major order, which `unswizzle` has to rearrange inside the graph.
        return swizzled, mxgpu.unswizzle(swizzled.contiguous(), "hopper_value_mma3", plain.shape, axis=-2)

    plain = torch.zeros(48, 80, dtype=torch.uint8, device="cuda")
    there_and_back()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        swizzled, restored = there_and_back()
    plain.copy_(random_tensor("cuda", 48, 80))
    graph.replay()
    same(swizzled.cpu().numpy(), mxref.swizzle(nonzero_bytes(48, 80), "hopper_value_mma3", axis=-2))
    same(restored.cpu().numpy(), nonzero_bytes(48, 80))


@pytest.mark.gpu
def test_launches_wait_for_the_current_stream():
    source = random_tensor("cuda", 256, 32)
    plain = torch.zeros_like(source)
    check(source, "blackwell_scale")
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream the swizzle would run during the delay, and see zeros.
        torch.cuda._sleep(100_000_000)
        plain.copy_(source)
        restored = mxgpu.unswizzle(mxgpu.swizzle(plain, "blackwell_scale"), "blackwell_scale", plain.shape)
        same(restored.cpu().numpy(), nonzero_bytes(256, 32))


@pytest.mark.slow
def test_torch_compile_makes_one_graph(device, monkeypatch):
    monkeypatch.undo()

    # On the CPU, Inductor would need a C++ compiler and half a minute.
    @torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", dynamic=True)
    def there_and_back(plain):
        swizzled = mxgpu.swizzle(plain, "hopper_value_mma3", axis=-2, pad_to=64)
        return swizzled, mxgpu.unswizzle(swizzled, "hopper_value_mma3", plain.shape, axis=-2, pad_to=64)

    plain = nonzero_bytes(40, 20)
    swizzled, restored = there_and_back(torch.from_numpy(plain).to(device))
    same(swizzled.cpu().numpy(), mxref.swizzle(plain, "hopper_value_mma3", axis=-2, pad_to=64))
    same(restored.cpu().numpy(), plain)


def test_bad_input_names_its_cause(device):
    plain = random_tensor(device, 4, 4)
    with pytest.raises(TypeError, match=r"data: .*float32"):
        mxgpu.swizzle(plain.float(), "cdna4_scale")
    with pytest.raises(TypeError, match="offsets:"):
        mxgpu.swizzle(plain, "cdna4_scale", offsets=[0, 4])
    with pytest.raises(ValueError, match="offsets:"):
        mxgpu.swizzle(plain, "cdna4_scale", offsets=torch.tensor([0, 5]))
    with pytest.raises(ValueError, match=r"data: expected shape \(1, 256\)"):
        mxgpu.unswizzle(plain, "cdna4_scale", (4, 4))
