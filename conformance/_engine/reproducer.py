"""A finding as a script that needs only torch and the kernel, to paste into a bug report."""

import base64
import textwrap
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from conformance._core.case import Argument, Array, DType, Operand, bits_of
from conformance._core.judgement import Expected
from conformance._core.signature import SIZES_KEYWORD
from conformance._engine import causes
from conformance._engine.triage import Failure
from conformance._worker.geometry import geometry
from conformance._worker.messages import Listed, Reply
from conformance._worker.targets import Target, importable_name

_MOST_LISTED = 512

_LOAD = """
# The decorator only has to hand over the function, so mxcheck need not be installed.
try:
    import conformance
except ImportError:
    conformance = sys.modules["conformance"] = types.ModuleType("conformance")
subjects = []
conformance.subject = lambda *_, name=None, **__: lambda f: subjects.append((name, f)) or f
"""

_REPAIRS = """
# Only for a machine without a GPU. The failing case follows this function.
def repair_interpreter():
{}
    return repair()

if os.environ.get("TRITON_INTERPRET") == "1":
    repairs = repair_interpreter()
"""

_LAUNCHES = """
# How a server makes the call. The failing case follows this function.
def launcher():
{}
    return {}
"""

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
        if not any(word in name for word in ("empty", "zeros", "full")) or not made.numel():
            return made
        if "empty" in name:
            made.untyped_storage().fill_(self.poison)
        return place(made, made.stride(), 0, made.untyped_storage().nbytes() // made.element_size(), self.poison ^ 1)
'''

_COMPARE = """
def check(actual, expected, checked=True, tolerance=0.0):
    actual, expected = torch.as_tensor(actual).cpu().contiguous().flatten(), expected.flatten()
    if expected.dtype == torch.uint8:
        actual = actual.view(torch.uint8)
    assert actual.numel() == expected.numel(), f"{actual.numel()} values in place of {expected.numel()}"
    a, e = actual.double(), expected.double()
    wrong = ~((a == e) | (a.isnan() & e.isnan()) | ((a - e).abs() <= tolerance)) & checked
    at = wrong.nonzero().flatten()[:8]
    assert not wrong.any(), f"at {at.tolist()}: expected {expected[at].tolist()}, got {actual[at].tolist()}"
"""

_BYTES = """
def as_bytes(results):
    return [torch.as_tensor(part).cpu().contiguous().flatten().view(torch.uint8).tolist() for part in results]
"""

_UNPACK = """
def unpack(text, dtype, shape):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)
"""

_STRAY_STORES = """for memory, view, poison in placed:
    view.copy_(memory.new_full((view.element_size(),), poison).view(view.dtype)[0])
    assert (memory == poison).all(), f"a store outside the tensor of shape {tuple(view.shape)}"
"""


def write_script(failure: Failure, target: Target, listed: Listed, expected: Sequence[Expected | None]) -> str:
    """The script fails while the fault is there, and otherwise prints "ok"."""
    call = failure.attempt.referee.signature.call(failure.attempt.case)
    inputs = [f"{_variable(operand)} = {_tensor(operand.array)}" for operand in call.operands]
    body = "\n".join([*inputs, "", _call_function(failure), _assertions(failure, expected), 'print("ok")'])
    helpers = {"Poisoned(": _ALLOCATIONS, "check(": _COMPARE, "as_bytes(": _BYTES, "unpack(": _UNPACK}
    code = "".join(text for use, text in helpers.items() if use in body) + "\n" + body
    loading, code = _loading(target, listed), (_PLACE if "place(" in code else "") + code
    known = ("base64", "faulthandler", "importlib", "runpy", "sys", "types", "zlib")
    device = "cpu" if listed.device == "cpu" else "cuda"
    head = [
        *(f"# {line}" for line in textwrap.wrap(ascii(f"{failure.cause.slug}: {failure.cause.summary}")[1:-1], 110)),
        f"import {', '.join(['os', *(module for module in known if f'{module}.' in loading + code)])}",
        "import torch",
        "",
        f"device = {device!r}",
        "if not torch.cuda.is_available():",
        '    os.environ.setdefault("TRITON_INTERPRET", "1")',
    ]
    if _was_interpreted(failure.attempt.reply) and not target.is_triton:
        loading += _REPAIRS.format(_source_of("repairs"))
    if failure.attempt.launch:
        loading += _LAUNCHES.format(_source_of("launches"), failure.attempt.launch)
    return "\n".join([*head, loading + code, ""])


def _was_interpreted(reply: Reply) -> bool:
    # A crash or a hang leaves only its stack.
    return reply.ran_on["kind"] == "interpreter" if reply.ran_on else "triton/runtime/interpreter.py" in reply.log


def _source_of(module: str) -> str:
    """A module of the worker as a function's body. Read as text, because the judging side imports no torch."""
    source = resources.files("conformance._worker").joinpath(f"{module}.py").read_text(encoding="utf-8")
    return textwrap.indent(source, "    ")


def _loading(target: Target, listed: Listed) -> str:
    if not target.is_file:
        lines = ['sys.path.insert(0, "")', f"importlib.import_module({target.location!a})"]
    else:
        path = Path(target.location)
        root, module = importable_name(path)
        folders = [str(folder) for folder in dict.fromkeys((path.parent, root))]
        run = f"importlib.import_module({module!a})" if "." in module else f"runpy.run_path({str(path)!a})"
        lines = [f"sys.path[:0] = {folders!a}", run]
    named = f'(name or getattr(f, "__name__", type(f).__name__)) == {listed.declared_name!a}'
    return _LOAD + "\n".join([*lines, f"kernel = [f for name, f in subjects if {named}][{listed.occurrence}]", ""])


def _call_function(failure: Failure) -> str:
    case, slug = failure.attempt.case, failure.cause.slug
    call = failure.attempt.referee.signature.call(case)
    stray = slug == "out-of-bounds-write"

    def argument(value: Argument) -> str:
        if isinstance(value, DType):
            return f"torch.{value.name}"
        return f"inputs[{call.operands.index(value)}]" if isinstance(value, Operand) else ascii(value)

    def operand(value: Operand) -> str:
        view, moved = (
            case.views.get(value.name) if value.viewable else None,
            f"{_variable(value)}.to(device, copy=True)",
        )
        where = geometry(value.array, view)
        if view == "far":
            empty = (
                f"torch.empty_strided({value.array.shape}, {where.strides}, dtype={_dtype(value.array)}, device=device)"
            )
            return f"{empty}.copy_({_variable(value)})"
        if view or stray or slug == causes.READS_OUTSIDE.slug:
            return f"place({moved}, {where.strides}, {where.offset}, {where.length}, poison)"
        return moved

    # That keyword is for the worker's wrapper, and the script calls the function bare.
    keywords = (f"{key}={argument(value)}" for key, value in call.kwargs.items() if key != SIZES_KEYWORD)
    arguments = [*map(argument, call.args), *keywords]
    lines = [
        f"def call(poison=0x{failure.attempt.poison.guard:02X}):",
        "    inputs = [",
        *(f"        {operand(value)}," for value in call.operands),
        "    ]",
    ]
    if failure.flaky:
        lines.insert(1, "    # Other values first, so that anything stale is wrong.")
        decoy = "t.view(torch.uint8).clone().zero_().view(t.dtype) if t.ndim > 1 and t.is_contiguous() else t"
        decoys = [text.replace("inputs[", "others[") for text in arguments]
        lines += [f"    others = [{decoy} for t in inputs]", "    if torch.rand(()) < 0.4:"]
        lines += [lines.pop(1).replace("#", "    #"), f"        kernel({', '.join(decoys)})"]
    poisoned = stray or slug == causes.UNWRITTEN.slug
    lines += ["    with Poisoned(poison):"] * poisoned
    made = f"kernel({', '.join(arguments)})"
    if failure.attempt.launch:
        lines[0] = lines[0].replace("(", "(launch=None, ")
        made = f"launch(lambda: {made}, inputs) if launch else {made}"
    lines += [f"{'    ' * (1 + poisoned)}result = {made}"]
    lines += ['    if device != "cpu":', "        torch.cuda.synchronize()"]
    if slug == "input-changed":
        originals = ", ".join(map(_variable, call.operands))
        lines += [f'    assert as_bytes(inputs) == as_bytes([{originals}]), "the call changed its input"']
    return "\n".join([*lines, "    return list(result) if isinstance(result, (tuple, list)) else [result]", ""])


def _assertions(failure: Failure, expected: Sequence[Expected | None]) -> str:
    slug, before = failure.cause.slug, ""
    if slug == causes.NONDETERMINISTIC.slug:
        before, test = "first = as_bytes(call())\n", 'assert as_bytes(call()) == first, "the result changed"\n'
    elif slug in (causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug):
        test = 'assert as_bytes(call(0xFF)) == as_bytes(call(0x7B)), "the result depends on the poison"\n'
    elif slug in causes.LAUNCHED:
        before = "plain = as_bytes(call())\n"
        test = 'assert as_bytes(call(launcher())) == plain, "the result is not a plain call\'s"\n'
    elif slug == "out-of-bounds-write":
        test = "call()\n" + _STRAY_STORES
    elif slug == "timeout":
        test = "faulthandler.dump_traceback_later(60, exit=True)\ncall()\n"
    elif slug in ("crash", "exception", "input-changed"):
        test = "call()\n"
    elif slug == "wrong-return":
        test = 'assert all(map(torch.is_tensor, call())), "the result is not tensors"\n'
    else:
        checks = (_check(index, wanted) for index, wanted in enumerate(expected) if wanted is not None)
        count = f'assert len(results) == {len(expected)}, f"{{len(results)}} results"\n' if expected else ""
        test = f"results = call()\n{count}{''.join(checks)}"
        if not expected:
            test += 'raise SystemExit(f"no expected values could be written here; it returned {results}")\n'
    return before + ("for _ in range(1000):\n" + textwrap.indent(test, "    ") if failure.flaky else test)


def _check(index: int, expected: Expected) -> str:
    values = bits_of(expected.values) if expected.values.itemsize == 1 else expected.values
    arguments = [f"results[{index}]", _tensor(values)]
    if expected.checked is not None and not np.all(expected.checked):
        arguments.append(f"checked={_tensor(np.broadcast_to(expected.checked, values.shape).ravel().astype(bool))}")
    if expected.tolerance is not None and np.any(expected.tolerance):
        tolerance = np.broadcast_to(expected.tolerance, values.shape).ravel().astype(np.float64)
        arguments.append(f"tolerance={_tensor(tolerance)}")
    return "check(\n" + "".join(f"    {text},\n" for text in arguments) + ")\n"


def _variable(operand: Operand) -> str:
    taken = operand.name in (
        "device",
        "kernel",
        "call",
        "check",
        "first",
        "inputs",
        "result",
        "results",
        "poison",
        "plain",
        "launch",
    )
    return f"{operand.name}_" if taken else operand.name


def _dtype(array: Array) -> str:
    return f"torch.{array.dtype.name}"


def _tensor(array: Array) -> str:
    """Source text for a CPU tensor with these very bits: as numbers where they are few."""
    if not array.size:
        return f"torch.empty({array.shape}, dtype={_dtype(array)})"
    if array.size > _MOST_LISTED:
        packed = base64.b64encode(zlib.compress(array.tobytes())).decode()
        return f'unpack("{packed}", {_dtype(array)}, {array.shape})'
    if array.dtype.kind in "biu":
        return f"torch.tensor({array.tolist()}, dtype={_dtype(array)})"
    with np.errstate(invalid="ignore"):
        numbers = array.astype(np.float64)
    if np.isfinite(numbers).all():
        return f"torch.tensor({numbers.tolist()}, dtype={_dtype(array)})"
    integers = array.view(f"i{array.itemsize}")
    return f"torch.tensor({integers.tolist()}, dtype={_dtype(integers)}).view({_dtype(array)})"
