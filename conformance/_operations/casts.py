"""The casts."""

from conformance._core.keywords import flag, named, only_if
from conformance._core.kind import Kind
from conformance._core.operation import Operation
from conformance._core.parameter import Parameter
from conformance._core.signature import Dimension, Signature
from conformance._operations.declaration import Declaration
from conformance._stages.dequantize.stage import Dequantize
from conformance._stages.quantize.fake import FakeQuantize
from conformance._stages.quantize.stage import Quantize
from conformance._stages.rounding import Round

_MATRIX = ("rows", "k")
_FLOATS_IN, _FLOATS_OUT = Parameter("x", _MATRIX), Parameter("values", _MATRIX)
# The forms of a tensor scale.
_GIVEN, _RETURNED = ("multiplier", "divisor", "amax"), ("returned", "returned_divisor", "returned_amax")


def encode(declared: Declaration) -> Operation:
    """`f(x) -> codes`: floats to the codes of a bare element, one per byte."""
    stage = Quantize(codes := _codes(declared))
    declared.accept(stage.keywords())
    signature = Signature(_dimensions(declared, stage.kind), (_FLOATS_IN,), (codes,))
    return declared.operation(signature, stage, allowable=stage.observed_causes())


def decode(declared: Declaration) -> Operation:
    """`f(codes, dtype) -> values`."""
    stage = Dequantize(codes := _codes(declared))
    declared.accept(stage.keywords())
    signature = Signature(_dimensions(declared, stage.kind), (codes,), (_FLOATS_OUT,), takes_dtype=True)
    return declared.operation(signature, stage, Round(), allowable=stage.observed_causes())


def quantize(declared: Declaration) -> Operation:
    """`f(x) -> (data, scales)`: floats to a block format."""
    stage = Quantize(blocks := _blocks(declared, (*_GIVEN, *_RETURNED)))
    declared.accept(stage.keywords())
    signature = Signature(_dimensions(declared, stage.kind), (_FLOATS_IN,), (blocks,))
    return declared.operation(signature, stage, allowable=stage.observed_causes())


def fake_quantize(declared: Declaration) -> Operation:
    """`f(x) -> values`: floats to a block format and back."""
    stage = FakeQuantize(blocks := _blocks(declared, _GIVEN, is_stored=False))
    declared.accept(stage.keywords())
    factor = [Parameter(name, (), dtypes=("float32",), by_keyword=True)] if (name := blocks.given_tensor_scale) else []
    signature = Signature(_dimensions(declared, stage.kind), (_FLOATS_IN, *factor), (_FLOATS_OUT,))
    return declared.operation(signature, stage, Round(), allowable=stage.observed_causes())


def dequantize(declared: Declaration) -> Operation:
    """`f(data, scales, dtype) -> values`."""
    stage = Dequantize(blocks := _blocks(declared, _GIVEN))
    declared.accept(stage.keywords())
    sizes = _MATRIX if declared.get("pass_shape", flag) else ()
    # Packed data cannot say that its last nibble is spare.
    dimensions = _dimensions(declared, stage.kind, even=stage.kind.is_packed and not sizes)
    signature = Signature(dimensions, (blocks,), (_FLOATS_OUT,), takes_dtype=True, takes_sizes=sizes)
    return declared.operation(signature, stage, Round(), allowable=stage.observed_causes())


def _dimensions(declared: Declaration, kind: Kind, even: bool = False) -> tuple[Dimension, ...]:
    return declared.dimension("rows", "row_multiple", "max_rows"), declared.last_dimension("k", kind.block, even=even)


def _codes(declared: Declaration) -> Parameter:
    return Parameter("codes", _MATRIX, declared.element(*declared.formats(1, "one element, such as 'e4m3'")))


def _blocks(declared: Declaration, tensor_scales: tuple[str, ...], is_stored: bool = True) -> Parameter:
    kind = declared.block_format(*declared.formats(1, "one block format, such as 'mxfp4'"))
    how = declared.get("tensor_scale", only_if(kind.has_tensor_scale, named(*tensor_scales), kind.name, "nvfp4"), "")
    return Parameter(
        "data",
        _MATRIX,
        kind,
        saved_as="codes",
        layouts=declared.layouts(kind, "data_layout") if is_stored else (None, None, None),
        divides=how.endswith("divisor"),
        returns_tensor_scale=how.startswith("returned"),
        from_amax=how.endswith("amax"),
    )
