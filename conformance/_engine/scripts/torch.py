"""A script in torch."""

from conformance._engine.scripts import Words

_HEAD = """import torch

device = {device!r}
if not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ:
    os.environ.update(TRITON_INTERPRET="1")"""

_PLACE = '''
def place(values, strides, offset, length, poison):
    """The values under these strides, in memory that otherwise holds the poison byte."""
    size, guard = values.element_size(), 1 << 16
    memory = torch.full((2 * guard + length * size,), poison, dtype=torch.uint8, device=values.device)
    view = memory.view(values.dtype).as_strided(values.shape, strides, guard // size + offset)
    placed.append((memory, view, poison))
    return view.copy_(values)

placed = []
'''

_ALLOCATIONS = '''
class Poisoned(torch.overrides.TorchFunctionMode):
    """Surrounds the kernel's own tensors with poison, and fills those that it leaves empty."""

    def __init__(self, poison):
        self.poison = poison

    def __torch_function__(self, func, types, args=(), kwargs=None):
        made, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        is_copy = name in ("tensor", "arange", "cat", "clone", "contiguous", "to", "float", "pad", "repeat")
        if not (is_copy or any(word in name for word in ("empty", "zeros", "ones", "full"))):
            return made
        if not made.numel() or any(made is arg for arg in args):
            return made
        if "empty" in name:
            made.untyped_storage().fill_(self.poison)
        guard = self.poison if self.poison == 0xFF else self.poison ^ 1
        return place(made, made.stride(), 0, made.untyped_storage().nbytes() // made.element_size(), guard)
'''

_COMPARE = """
def check(actual, expected, checked=True, tolerance=0.0, **naming):
    actual, expected = torch.as_tensor(actual).cpu().contiguous().flatten(), expected.flatten()
    if expected.dtype == torch.uint8:
        actual = actual.view(torch.uint8)
    assert actual.numel() == expected.numel(), f"{actual.numel()} values in place of {expected.numel()}"
    a, e = actual.double(), expected.double()
    wrong = ~((a == e) | (a.isnan() & e.isnan()) | ((a - e).abs() <= tolerance)) & checked
    at = wrong.nonzero().flatten()[:8]
    return [text for each in zip(at.tolist(), e[at].tolist(), a[at].tolist()) for text in describe(*each, **naming)]
"""

_BYTES = """
def as_bytes(results):
    parts = [torch.as_tensor(part).cpu().contiguous() for part in results]
    return [(part.shape, part.flatten().view(torch.uint8).tolist()) for part in parts]
"""

_UNPACK = """
def unpack(text, dtype, shape):
    return torch.frombuffer(bytearray(lzma.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)
"""

_STRAY_STORES = """for memory, view, poison in placed:
    view.copy_(memory.new_full((view.element_size(),), poison).view(view.dtype)[0])
    assert (memory == poison).all(), f"a store outside the tensor of shape {tuple(view.shape)}"
"""


TORCH = Words(
    head=_HEAD,
    helpers={"place(": _PLACE, "Poisoned(": _ALLOCATIONS, "check(": _COMPARE, "as_bytes(": _BYTES, "unpack(": _UNPACK},
    dtype="torch.{name}",
    literal="torch.tensor({values}, dtype={dtype})",
    empty="torch.empty({shape}, dtype={dtype})",
    moved="{variable}.to(device, copy=True)",
    far="torch.empty_strided({shape}, {strides}, dtype={dtype}, device=device).copy_({variable})",
    decoy="t.view(torch.uint8).clone().zero_().view(t.dtype) if t.ndim > 1 and t.is_contiguous() else t",
    is_array="torch.is_tensor",
    wait=('if device != "cpu":', "    torch.cuda.synchronize()"),
    stray_stores=_STRAY_STORES,
)
