"""A finding as a script that needs only the kernel and its array library, to paste into a bug report."""

import textwrap
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from conformance._core.case import Argument, DType, Operand, bits_of
from conformance._core.growth import growth_of
from conformance._core.judgement import Expected
from conformance._core.signature import SIZES_KEYWORD
from conformance._engine import causes
from conformance._engine.caller import Attempt
from conformance._engine.scripts import Words
from conformance._engine.scripts.numpy import JAX, NUMPY
from conformance._engine.scripts.torch import TORCH
from conformance._engine.triage import Failure
from conformance._worker.geometry import geometry
from conformance._worker.messages import Listed, Reply
from conformance._worker.targets import Target, importable_name

_WORDS = {"torch": TORCH, "numpy": NUMPY, "jax": JAX}
# Names that the script has a use for.
_TAKEN = {
    "pin",
    "pinned",
    "listed",
    "variants",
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
}

_LOAD = """
# The decorator only has to hand over the function, so mxcheck need not be installed.
try:
    import conformance
except ImportError:
    conformance = sys.modules["conformance"] = types.ModuleType("conformance")
    conformance.operation = lambda **_: lambda reference: reference
    conformance.may_round = conformance.erf = None
subjects = []
conformance.subject = lambda *_, name=None, variants=None, **__: lambda f: subjects.append((name, f, variants)) or f
"""

_TUNING = """
# This holds the autotuner to the configuration that fails.
def pin():
{}
    return Pin({!a}, {!a}).held()

import triton
pinned = pin()
pinned.__enter__()
"""

_LISTED = "listed = lambda given: sorted(given, key=repr) if isinstance(given, (set, frozenset)) else list(given)\n"

_REPAIRS = """
# Only for a machine without a GPU. The failing case follows this function.
def repair_interpreter():
{}
    return repair()

if os.environ.get("TRITON_INTERPRET") == "1":
    repairs = repair_interpreter()
"""

_COPIES = """
# The kernel gets many copies of the failing case, which follows this function.
def copies():
{}
    return in_copies

kernel = copies()(kernel, {})
"""

_LAUNCHES = """
# How a server makes the call. The failing case follows this function.
def launcher():
{}
    return {}
"""


def write_script(failure: Failure, target: Target, listed: Listed, expected: Sequence[Expected | None]) -> str:
    """The script fails while the fault is there, and otherwise prints "ok"."""
    call, words = failure.attempt.referee.signature.call(failure.attempt.case), _WORDS[listed.subject.arrays]
    inputs = [f"{_variable(operand)} = {words.array(operand.array)}" for operand in call.operands]
    body = "\n".join(
        [*inputs, "", _call_function(failure, words), _assertions(failure, expected, words), 'print("ok")']
    )
    used = "".join(text for use, text in words.helpers.items() if use in body) + body
    code = "".join(text for use, text in words.helpers.items() if use in used) + "\n" + body
    loading = _loading(target, listed) + _pinning(failure.attempt, listed)
    known = ("base64", "faulthandler", "functools", "importlib", "lzma", "random", "runpy", "sys", "types")
    device = "cuda" if (failure.attempt.reply.ran_on or {}).get("kind") == "gpu" or listed.device != "cpu" else "cpu"
    head = [
        *(f"# {line}" for line in textwrap.wrap(ascii(f"{failure.cause.slug}: {failure.cause.summary}")[1:-1], 110)),
        f"import {', '.join(['os', *(module for module in known if f'{module}.' in loading + code)])}",
        words.head.format(device=device),
    ]
    if _was_interpreted(failure.attempt.reply) and not target.is_triton:
        loading += _REPAIRS.format(_source_of("repairs"))
    if failure.attempt.launch:
        loading += _LAUNCHES.format(_source_of("launches"), failure.attempt.launch)
    if growth := growth_of(failure.attempt.referee.signature, failure.attempt.case):
        loading += _COPIES.format(_source_of("copies"), growth)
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
    chosen = f"kernel, variants = [(f, each) for name, f, each in subjects if {named}][{listed.occurrence}]"
    return _LOAD + "\n".join([*lines, chosen, ""])


def _pinning(attempt: Attempt, listed: Listed) -> str:
    variant, text = attempt.pinned, _LISTED if attempt.pinned.keywords else ""
    for keyword, label in variant.keywords:
        index = list(listed.subject.variants[keyword]).index(label)
        text += f"# {ascii(f'{keyword}={label}')[1:-1]}\n"
        text += f"kernel = functools.partial(kernel, {keyword}=listed(variants[{keyword!a}])[{index}])\n"
    if variant.kernel or "/triton/runtime/autotuner.py" in attempt.reply.log:
        text += _TUNING.format(_source_of("tuning"), variant.kernel, variant.config)
    return text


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
        checks = (_check(index, wanted, words) for index, wanted in enumerate(expected) if wanted is not None)
        count = f'assert len(results) == {len(expected)}, f"{{len(results)}} results"\n' if expected else ""
        test = f"results = call()\n{count}{''.join(checks)}"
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
    return "check(\n" + "".join(f"    {text},\n" for text in arguments) + ")\n"


def _variable(operand: Operand) -> str:
    return f"{operand.name}_" if operand.name in _TAKEN else operand.name
