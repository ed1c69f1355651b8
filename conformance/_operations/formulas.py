"""An operation whose model is a NumPy reference, built from the types of its inputs and outputs."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mxref
from conformance._core.bug import Bug
from conformance._core.definition import Definition, UserOperation
from conformance._core.kind import Kind
from conformance._core.operation import Operation
from conformance._core.parameter import Parameter
from conformance._core.signature import Dimension, Signature
from conformance._core.subject import Described, Subject, dtype_name
from conformance._intervals import Precision
from conformance._operations import casts
from conformance._operations.declaration import Declaration
from conformance._stages.formula.evaluation import evaluate
from conformance._stages.formula.roundings import rounds_keyword
from conformance._stages.formula.stage import Formula, absent
from conformance._stages.matmul.accumulators import exact_bits

_TYPE = re.compile(r"\s*(?P<type>[^\[\]]+?)\s*(?:\[(?P<dims>[^\[\]]*)\])?\s*")
_INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
_ELEMENTS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_EXAMPLES = 'such as "float[rows, k]", "float32[k]", "mxfp8[rows, k]", "index(experts)[rows]", or "float" for a number'
# The formula's own declaration answers these for its casts.
_NOT_PASSED_ON = ("row_multiple", "max_rows", "max_k", "sizes", "variants", "allow")


def defined(declared: Declaration) -> Operation:
    """A user's own operation."""
    definition = declared.subject.definition
    assert definition is not None
    declared.formats(0, "no format, since its types are in its signature")
    reference = definition.reference if isinstance(definition, UserOperation) else None
    return formula(declared, reference, *parameters_of(definition))


def parameters_of(definition: Definition) -> tuple[list[Parameter], list[Parameter]]:
    """Raises ValueError, naming the input or output, if the types do not make a signature."""
    inputs = [parameter(name, text, "inputs") for name, text in definition.inputs]
    outputs = [parameter(name, text, "outputs") for name, text in definition.outputs]
    known = list(dict.fromkeys(name for each in inputs for name in each.dims or ()))
    for side, parameters in (("inputs", inputs), ("outputs", outputs)):
        names = [name for each in parameters for name in (*each.part_names, each.given_tensor_scale) if name]
        for each in parameters:
            if missing := [name for name in (*(each.dims or ()), each.indexes) if name and name not in known]:
                problem = (
                    f"no input has the dimension {missing[0]!r}, so its size is unknown; they have {', '.join(known)}"
                )
                raise ValueError(f"{side}: {each.name}: {problem}")
            if names.count(each.name) > 1:
                raise ValueError(f"{side}: {each.name}: that is also the name of a part of another tensor")
    if not inputs[0].dims:
        raise ValueError(f"inputs: {inputs[0].name}: the first input must have a dimension")
    return inputs, outputs


def parameter(name: str, text: str, side: str) -> Parameter:
    try:
        return _parameter(name, text, is_output=side == "outputs")
    except ValueError as error:
        raise ValueError(f"{side}: {name}: {error}") from None


def _parameter(name: str, text: str, is_output: bool) -> Parameter:
    if not (match := _TYPE.fullmatch(text)):
        raise ValueError(f"cannot read {text!r}; expected a type and its dimensions, {_EXAMPLES}")
    type_, listed = match["type"].removeprefix("torch."), (match["dims"] or "").strip().removesuffix(",")
    dims = tuple(each.strip() for each in listed.split(",")) if listed else ()
    for dim in dims:
        if not (dim.isidentifier() or (dim.isascii() and dim.isdigit() and int(dim))):
            raise ValueError(f"{dim!r} in {text!r} is neither the name of a dimension nor a size")
    plain = Parameter(name, dims, prefix=f"{name}_")
    if match["dims"] is None:
        if type_ != "float" or is_output:
            raise ValueError(f"{text!r} has no dimensions; write them in brackets, as in {type_}[rows, k]")
        return replace(plain, dtypes=("float32",), is_number=True)
    if type_ == "float":
        return plain
    with contextlib.suppress(ValueError):
        return replace(plain, dtypes=(dtype_name(type_),))
    if (index := re.fullmatch(r"index\(\s*(\w+)\s*\)", type_)) and not is_output:
        return replace(plain, kind=Kind.of_numbers("int32"), indexes=index[1])
    if type_ in _INTEGERS and not is_output:
        return replace(plain, kind=Kind.of_numbers(type_))
    try:
        kind = Kind.named(_ELEMENTS.get(type_, type_))
    except ValueError as error:
        detail = str(error) if ":" in type_ else f"expected float, a dtype, a format or index(DIM), {_EXAMPLES}"
        raise ValueError(f"{type_!r} is no type of an {'output' if is_output else 'input'}; {detail}") from None
    if not kind.scaled and not is_output and kind.name in _ELEMENTS.values():
        kind = Kind.of_numbers(kind.name)
    # A stack has a tensor scale and tiles for each matrix, so an output that is one is no matrix of more rows.
    is_stackable = not (is_output and (kind.has_tensor_scale or kind.block_shape[0] != 1))
    least, most = 2 if kind.scaled else is_output, math.inf if is_stackable else 2
    if not least <= len(dims) <= (min(most, 3) if kind.scaled and not is_output else most):
        raise ValueError(
            f"{kind.name} cannot have {len(dims)} dimension(s) here; give it two, with blocks along the last"
        )
    return replace(plain, kind=kind)


def formula(
    declared: Declaration,
    reference: Callable[..., Any] | None,
    inputs: Sequence[Parameter],
    outputs: Sequence[Parameter],
    bugs: Sequence[Bug] = (),
) -> Operation:
    """`reference` is None in a process that has not loaded the user's file."""
    written = {each.name for each in outputs}
    inputs = [replace(_laid_out(declared, each), is_written=each.name in written) for each in inputs]
    dimensions = _dimensions(declared, [*inputs, *outputs])
    declared.get("rounds", rounds_keyword)
    model = declared.get("accumulator", lambda keyword, value: str(mxref.get_accumulator(value)))
    options = _cast_options(declared, [each for each in outputs if each.kind])
    made = {each.name: _cast(declared.subject, each, options[each.name]) for each in outputs if each.kind}
    signature = Signature(dimensions, tuple(inputs), tuple(_as_made(each, made.get(each.name)) for each in outputs))
    stage = Formula(
        signature, partial(evaluate, reference) if reference else absent, made, _precision(model, inputs), bugs
    )
    operation = declared.operation(
        signature, stage, allowable=[slug for each in made.values() for slug in each.allowable]
    )
    for each in (each for each in outputs if each.kind):
        allowed = [slug for slug in operation.subject.options.get("allow", ()) if slug in made[each.name].allowable]
        made[each.name] = _cast(declared.subject, each, {**options[each.name], "allow": allowed or None})
    return operation


def _laid_out(declared: Declaration, parameter: Parameter) -> Parameter:
    if not (parameter.kind and parameter.kind.scaled):
        return parameter
    return replace(parameter, layouts=declared.layouts(parameter.kind, f"{parameter.name}_layout", parameter.prefix))


def _dimensions(declared: Declaration, parameters: Sequence[Parameter]) -> tuple[Dimension, ...]:
    """A dimension that holds blocks has whole ones, unless the subject declares another multiple."""
    blocks = {name: 1 for each in parameters for name in each.dims or ()}
    for each in parameters:
        if each.kind and each.dims:
            blocks[each.dims[-1]] = math.lcm(blocks[each.dims[-1]], each.kind.block, 2 if each.kind.is_packed else 1)
    # `k_multiple` is for the dimension called k, or else for the last of the first input.
    last = "k" if "k" in blocks else (parameters[0].dims or ())[-1]
    dimensions = []
    for name, block in blocks.items():
        if name.isdigit():
            dimensions.append(Dimension(name, int(name), int(name)))
        elif name == last:
            is_even = any(each.kind and each.kind.is_packed and each.axis(name) == -1 for each in parameters[:-1])
            dimensions.append(declared.last_dimension(name, block, even=is_even))
        else:
            multiple = "row_multiple" if name == "rows" else f"{name}_multiple"
            dimensions.append(declared.dimension(name, multiple, f"max_{name}", default=block))
    return tuple(dimensions)


def _precision(accumulator: str | None, inputs: Sequence[Parameter]) -> Precision:
    """Two FP8 operands with no scales, or with float ones, exist to be given to an FP8 tensor core."""
    kinds = [each.kind for each in inputs if each.kind and not each.holds_integers]
    is_fp8 = [kind.element.bits == 8 and (kind.has_wide_scales or not kind.scaled) for kind in kinds]
    if accumulator is None and sum(is_fp8) < 2:
        return Precision()
    model = mxref.get_accumulator(accumulator or "ada_fp8")
    return Precision(min(exact_bits(model), 24), model.promote)


# The casts of the outputs


def _cast_options(declared: Declaration, outputs: Sequence[Parameter]) -> dict[str, dict[str, Any]]:
    """A cast's keyword holds for each output that takes it. With an output's prefix it holds for that one."""
    options: dict[str, dict[str, Any]] = {each.name: {} for each in outputs}

    def check(keyword: str, takers: Sequence[Parameter], _: str, value: Any) -> Any:
        errors = []
        for each in takers:
            try:
                options[each.name] |= _cast(declared.subject, each, {keyword: value}).subject.options
            except (ValueError, TypeError) as error:
                errors.append(error)
        if len(errors) == len(takers):
            raise errors[0]
        return next((options[each.name][keyword] for each in takers if keyword in options[each.name]), None)

    keywords = {each.name: _declare_cast(declared.subject, each, {})[1].keywords for each in outputs}
    for keyword in dict.fromkeys(name for names in keywords.values() for name in names if name not in _NOT_PASSED_ON):
        declared.get(keyword, partial(check, keyword, outputs))
        for each in outputs:
            if each.prefix and each.prefix + keyword in declared.subject.options:
                declared.get(each.prefix + keyword, partial(check, keyword, [each]))
    return options


def _declare_cast(subject: Subject, output: Parameter, options: Mapping[str, Any]) -> tuple[Operation, Declaration]:
    assert output.kind is not None
    described: Described = output.kind.format or output.kind.element
    op, build = ("quantize", casts.quantize) if output.kind.scaled else ("encode", casts.encode)
    declared = Declaration(Subject(op, (described,), dtypes=subject.dtypes, finite=subject.finite, options=options))
    return build(declared), declared


def _cast(subject: Subject, output: Parameter, options: Mapping[str, Any]) -> Operation:
    return _declare_cast(subject, output, options)[0]


def _as_made(output: Parameter, cast: Operation | None) -> Parameter:
    """With the layouts and the form of tensor scale that its cast declares."""
    if cast is None:
        return output
    return replace(cast.signature.outputs[0], name=output.name, dims=output.dims, prefix=output.prefix, saved_as="")
