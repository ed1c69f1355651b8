"""A finding as a script that needs only the kernel and its array library, to paste into a bug report."""

import re
import textwrap
from collections.abc import Sequence
from importlib import resources

import numpy as np

from conformance._core.case import Argument, DType, Operand, bits_of
from conformance._core.growth import growth_of
from conformance._core.judgement import Expected
from conformance._core.signature import SIZES_KEYWORD
from conformance._engine import causes
from conformance._engine.caller import Attempt
from conformance._engine.scripts import Words
from conformance._engine.scripts.loading import loading
from conformance._engine.scripts.numpy import JAX, NUMPY
from conformance._engine.scripts.torch import TORCH
from conformance._engine.triage import Failure
from conformance._worker.geometry import geometry
from conformance._worker.messages import Listed, Reply
from conformance._worker.targets import Target

_WORDS = {"torch": TORCH, "numpy": NUMPY, "jax": JAX}
# Names that the script has a use for.
_TAKEN = {
    "pin", "pinned", "repairs", "device", "kernel", "call", "check", "describe", "first", "inputs", "load", "main",
    "others", "result", "results", "poison", "plain", "launch", "wrong",
}  # fmt: skip
_MODULES = "atexit base64 ctypes faulthandler functools importlib lzma pathlib random runpy shutil sys tempfile types"

_DESCRIBE = '''
def describe(at, expected, actual, name, shape=(), values=(), packed=False, offsets=None):
    """A wrong entry in the report's terms: by its index in the tensor, and by the values that codes stand for."""
    def text(number):
        if values:
            return values[int(number)] if number < len(values) else f"the byte {int(number)}"
        shorter = (repr(float(f"{number:.{digits}g}")) for digits in range(1, 10) if len(repr(number)) > 12)
        same = (each for each in shorter if ctypes.c_float(float(each)).value == number)
        return next(same, repr(number)).removesuffix(".0").replace("nan", "NaN").replace("inf", "Inf")
    if not shape or (offsets and at not in offsets):
        part, values = "the padding of " if shape else "", ()
        return [f"at offset {at} of {part}{name}: expected {text(expected)}, got {text(actual)}"]
    at, index = offsets.index(at) if offsets else at, []
    for size in reversed(shape):
        at, index = at // size, [at % size, *index]
    entries = [(index, expected, actual)]
    if packed:
        nibbles = [(half, int(expected) >> 4 * half & 15, int(actual) >> 4 * half & 15) for half in (0, 1)]
        entries = [([*index[:-1], 2 * index[-1] + half], e, a) for half, e, a in nibbles if e != a]
    return [f"at {index} of {name}: expected {text(e)}, got {text(a)}" for index, e, a in entries]
'''

_NEEDS_A_GPU = 'assert device == "cpu" or torch.cuda.is_available(), "this failed on a GPU, and there is none here"\n'

_TUNING = """
# This holds the autotuner to the configuration that fails.
def pin():
{}
    return Pin({!a}, {!a}).held()
"""

_PINNED = "import triton\nglobal pinned\npinned = pin()\npinned.__enter__()\n"

_LISTED = "listed = lambda given: sorted(given, key=repr) if isinstance(given, (set, frozenset)) else list(given)\n"

_REPAIRS = """
# Only for a machine without a GPU. The failing case follows this function.
def repair_interpreter():
{}
    return repair()
"""

_REPAIRED = 'global repairs\nif os.environ.get("TRITON_INTERPRET") == "1":\n    repairs = repair_interpreter()\n'

_COPIES = """
# The kernel gets many copies of the failing case, which follows this function.
def copies():
{}
    return in_copies
"""

_LAUNCHES = """
# How a server makes the call. The failing case follows this function.
def launcher():
{}
    return {}
"""


def write_script(failure: Failure, target: Target, listed: Listed, expected: Sequence[Expected | None]) -> str:
    """The script fails while the fault is there, and otherwise prints "ok"."""
    attempt, words = failure.attempt, _WORDS[listed.subject.arrays]
    operands = attempt.referee.signature.call(attempt.case).operands
    inputs = "".join(f"{_variable(operand)} = {words.array(operand.array)}\n" for operand in operands)
    # One statement does it all, so that at the Python prompt nothing says "ok" after a failure.
    steps = f'global kernel\nkernel = load()\n{_assertions(failure, expected, words)}print("ok")\n'
    body = "\n".join([inputs, _call_function(failure, words), _function("main", steps), "main()"])
    helpers = {**words.helpers, "describe(": _DESCRIBE}
    used = "".join(text for use, text in helpers.items() if use in body) + body
    needed = "".join(text for use, text in helpers.items() if use in used)
    code = f"{_loader(attempt, target, listed)}{needed}\n{body}"
    head = [
        *(f"# {line}" for line in textwrap.wrap(ascii(f"{failure.cause.slug}: {failure.cause.summary}")[1:-1], 110)),
        f"import {', '.join(['os', *(module for module in _MODULES.split() if f'{module}.' in code)])}",
        words.head.format(device=_device(attempt, listed)),
    ]
    # At the prompt an empty line would end the block that it stands in.
    return re.sub(r"\n\s*\n(?= )", "\n", "\n".join([*head, code, ""]))


def _device(attempt: Attempt, listed: Listed) -> str:
    return "cuda" if (attempt.reply.ran_on or {}).get("kind") == "gpu" or listed.device != "cpu" else "cpu"


def _function(name: str, body: str) -> str:
    return f"def {name}():\n{textwrap.indent(body, '    ')}"


def _loader(attempt: Attempt, target: Target, listed: Listed) -> str:
    """The function `load`, which gives the kernel, and what that needs."""
    definitions, steps = loading(target, listed)
    variant = attempt.pinned
    if listed.subject.arrays == "torch" and _device(attempt, listed) == "cuda":
        steps = _NEEDS_A_GPU + steps
    if variant.keywords:
        steps += _LISTED
    for keyword, label in variant.keywords:
        index = list(listed.subject.variants[keyword]).index(label)
        steps += f"# {ascii(f'{keyword}={label}')[1:-1]}\n"
        steps += f"kernel = functools.partial(kernel, {keyword}=listed(variants[{keyword!a}])[{index}])\n"
    if variant.kernel or "/triton/runtime/autotuner.py" in attempt.reply.log:
        definitions += _TUNING.format(_source_of("tuning"), variant.kernel, variant.config)
        steps += _PINNED
    if _was_interpreted(attempt.reply) and not target.is_triton:
        definitions += _REPAIRS.format(_source_of("repairs"))
        steps += _REPAIRED
    if attempt.launch:
        definitions += _LAUNCHES.format(_source_of("launches"), attempt.launch)
    if growth := growth_of(attempt.referee.signature, attempt.case):
        definitions += _COPIES.format(_source_of("copies"))
        steps += f"kernel = copies()(kernel, {growth})\n"
    return f"{definitions}\n" + _function("load", f"{steps}return kernel\n")


def _was_interpreted(reply: Reply) -> bool:
    # A crash or a hang leaves only its stack.
    return reply.ran_on["kind"] == "interpreter" if reply.ran_on else "triton/runtime/interpreter.py" in reply.log


def _source_of(module: str) -> str:
    """A module of the worker as a function's body. Read as text, because the judging side imports no torch."""
    source = resources.files("conformance._worker").joinpath(f"{module}.py").read_text(encoding="utf-8")
    return textwrap.indent(source, "    ")


def _call_function(failure: Failure, words: Words) -> str:
    case, slug = failure.attempt.case, failure.cause.slug
    call = failure.attempt.referee.signature.call(case)
    stray = slug == "out-of-bounds-write"

    def argument(value: Argument) -> str:
        if isinstance(value, DType):
            return words.dtype.format(name=value.name)
        return f"inputs[{call.operands.index(value)}]" if isinstance(value, Operand) else ascii(value)

    def operand(value: Operand) -> str:
        view, variable = case.views.get(value.name) if value.viewable else None, _variable(value)
        where, moved = geometry(value.array, view), words.moved.format(variable=variable)
        if view == "far":
            dtype = words.dtype_of(value.array)
            return words.far.format(variable=variable, shape=value.array.shape, dtype=dtype, **vars(where))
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
    decoy_call = f"kernel({', '.join(text.replace('inputs[', 'others[') for text in arguments)})"
    if failure.flaky or slug == causes.OVERWRITES.slug:
        lines.append(f"    others = [{words.decoy} for t in inputs]")
    if failure.flaky:
        lines += ["    if random.random() < 0.4:", "        # Other values first, so that anything stale is wrong."]
        lines.append(f"        {decoy_call}")
    poisoned = stray or slug in (causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug)
    lines += ["    with Poisoned(poison):"] * poisoned
    made = f"kernel({', '.join(arguments)})"
    if failure.attempt.launch:
        lines[0] = lines[0].replace("(", "(launch=None, ")
        made = f"launch(lambda: {made}, inputs) if launch else {made}"
    lines += [f"{'    ' * (1 + poisoned)}result = {made}"]
    lines += [f"    {line}" for line in words.wait]
    lines.append("    results = list(result) if isinstance(result, (tuple, list)) else [result]")
    if slug == "input-changed":
        originals = ", ".join(
            f"inputs[{i}]" if each.writable else _variable(each) for i, each in enumerate(call.operands)
        )
        lines += [f'    assert as_bytes(inputs) == as_bytes([{originals}]), "the call changed its input"']
    if slug == causes.OVERWRITES.slug:
        lines += ["    before = as_bytes(results)", f"    {decoy_call}"]
        lines.append('    assert as_bytes(results) == before, "the next call changed the result"')
    return "\n".join([*lines, "    return results", ""])


def _assertions(failure: Failure, expected: Sequence[Expected | None], words: Words) -> str:
    slug, before = failure.cause.slug, ""
    if slug == causes.NONDETERMINISTIC.slug:
        before, test = "first = as_bytes(call())\n", 'assert as_bytes(call()) == first, "the result changed"\n'
    elif slug in (causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug):
        test = 'assert as_bytes(call(0xFF)) == as_bytes(call(0x7B)), "the result depends on the poison"\n'
    elif slug in causes.LAUNCHED:
        before = "plain = as_bytes(call())\n"
        test = 'assert as_bytes(call(launcher())) == plain, "the result is not a plain call\'s"\n'
    elif slug == "out-of-bounds-write":
        test = "call()\n" + words.stray_stores
    elif slug == "timeout":
        test = "faulthandler.dump_traceback_later(60, exit=True)\ncall()\n"
    elif slug in ("crash", "exception", "input-changed", causes.OVERWRITES.slug):
        test = "call()\n"
    elif slug == "wrong-dtype":
        seen = [output.dtype.name for output in failure.attempt.reply.outputs[: len(expected) or None]]
        test = f'assert [str(part.dtype).split(".")[-1] for part in call()] != {seen}, "the dtype is wrong"\n'
    elif slug == "wrong-return":
        test = f'assert all(map({words.is_array}, call())), "the result is not tensors"\n'
    else:
        # Scales come after their data, and explain it.
        checks = [_check(index, wanted, words) for index, wanted in enumerate(expected) if wanted is not None][::-1]
        count = f'assert len(results) == {len(expected)}, f"{{len(results)}} results"\n' if expected else ""
        test = f'results, wrong = call(), []\n{count}{"".join(checks)}assert not wrong, "; ".join(wrong[:8])\n'
        if slug == "wrong-shape":
            # The values are compared flat, so they may all be right.
            shapes = [output.shape for output in failure.attempt.reply.outputs[: len(expected) or None]]
            test += f'assert [tuple(part.shape) for part in results] != {shapes}, "the shape is wrong"\n'
        if not expected:
            test += 'raise SystemExit(f"no expected values could be written here; it returned {results}")\n'
    return before + ("for _ in range(1000):\n" + textwrap.indent(test, "    ") if failure.flaky else test)


def _check(index: int, expected: Expected, words: Words) -> str:
    values = bits_of(expected.values) if expected.values.itemsize == 1 else expected.values
    arguments = [f"results[{index}]", words.array(values)]
    if expected.checked is not None and not np.all(expected.checked):
        arguments.append(f"checked={words.array(np.broadcast_to(expected.checked, values.shape).ravel().astype(bool))}")
    if expected.tolerance is not None and np.any(expected.tolerance):
        tolerance = np.broadcast_to(expected.tolerance, values.shape).ravel().astype(np.float64)
        arguments.append(f"tolerance={words.array(tolerance)}")
    naming = expected.naming
    arguments.append(f"name={naming.name!a}, shape={naming.shape}{', packed=True' if naming.packed else ''}")
    if naming.values:
        arguments.append(f'values="{" ".join(naming.values)}".split()')
    if naming.offsets is not None:
        arguments.append(f"offsets={words.array(naming.offsets)}.tolist()")
    return "wrong += check(\n" + "".join(f"    {text},\n" for text in arguments) + ")\n"


def _variable(operand: Operand) -> str:
    return f"{operand.name}_" if operand.name in _TAKEN else operand.name
