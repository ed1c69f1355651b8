"""How each producer stores a quantized tensor in safetensors: one record for each way."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from mxref import Layout, get_layout
from mxref.layouts import Digit

# What the stored tensor scale is: the multiplier, its inverse, or the tensor's largest magnitude.
Sense = Literal["multiplier", "divisor", "amax"]


@dataclass(frozen=True)
class Names:
    """The endings of a tensor's arrays, after their common stem. `plain` is that of the unquantized tensor."""

    data: str
    scales: str
    plain: str = ""
    factor: str | None = None
    zero_points: str | None = None
    # The group of each column, where the columns were quantized in another order.
    groups: str | None = None
    shape: str | None = None


@dataclass(frozen=True)
class Coding:
    """By the file's types: the element that the data holds, and the scale. Then the blocks to try, in order."""

    elements: Mapping[str, str]
    scales: Mapping[str, str]
    blocks: tuple[str, ...]


@dataclass(frozen=True)
class Convention:
    """`name` is what the user picks it by. `writers` are the producers that use it, as their configs spell them."""

    name: str
    container: str
    writers: tuple[str, ...]
    names: Names
    codings: tuple[Coding, ...]
    sense: Sense = "multiplier"
    # Those of "factor" and "zero_points" that must be there.
    needs: tuple[str, ...] = ()
    # The axis of the unquantized tensor along which blocks run. Layouts see the blocks along their columns.
    axis: Literal[-1, -2] = -1
    data_layout: Layout | None = None
    scale_layout: Layout | None = None
    zero_layout: Layout | None = None
    high_nibble_first: bool = False
    # Signed integers are stored with half their range added.
    biased: bool = False
    # FP6 elements take a byte each.
    unpacked: bool = False
    # The data's last axis is one block.
    blocked: bool = False
    # What sets it apart from the others that have its header.
    trait: str = ""

    @property
    def is_swizzled(self) -> bool:
        return self.scale_layout is _BLACKWELL


FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
E8M0 = {"U8": "e8m0", "F8_E8M0": "e8m0"}
_FP8 = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
_FP4 = {"U8": "e2m1", "F4": "e2m1"}
_TILES = ("128x128", "64x64", "32x32", "256x256")
_GROUPS = ("1x128", "1x64", "1x32", "1x16", "1x256", "1x512", "1x1024", "row")

MX = Coding({**_FP4, **_FP8, "F6_E2M3": "e2m3", "F6_E3M2": "e3m2", "I8": "int8"}, E8M0, ("1x32",))
_MXFP8 = replace(MX, elements=_FP8)
_MXFP4_IN_I8, _E2M3, _E3M2 = (replace(MX, elements=one) for one in ({"I8": "e2m1"}, {"U8": "e2m3"}, {"U8": "e3m2"}))
_NVFP4 = Coding(_FP4, {"F8_E4M3": "e4m3"}, ("1x16",))
_NVFP4_OR_32 = replace(_NVFP4, blocks=("1x16", "1x32"))
_BYTES = Coding({**_FP8, "I8": "int8"}, FLOATS, ("tensor", "row", *_TILES, *_GROUPS))
_FP8_TILES = Coding(_FP8, FLOATS, ("128x128", *_BYTES.blocks))
_FP8_BY_POWERS = Coding(_FP8, E8M0, ("1x32", "128x128", "32x32"))
_DEEPSEEK = (
    _FP8_TILES,
    _FP8_BY_POWERS,
    Coding({**_FP4, "I8": "e2m1"}, {**E8M0, **FLOATS}, ("1x32",)),
    Coding({"I8": "int8"}, FLOATS, ("128x128",)),
)
_UINT4, _INT4, _INT8 = (Coding({"I32": element}, FLOATS, (*_GROUPS, "tensor")) for element in ("uint4", "int4", "int8"))

_BLACKWELL, _BY_COLUMNS = get_layout("blackwell_scale"), get_layout("column_major_scale")
_BYTES_BY_COLUMNS = Layout("bytes by columns", "data", (), (), by_columns=True)
_ROW_PAIRS = Layout("two rows to a byte", "4bit", (), (Digit("c", 1, 2), Digit("r", 1, 2)), item_bits=4)
_EIGHT_ROWS = Layout("eight rows to a word", "zero_points", (), (Digit("r", 1, 8),), item_bits=4)
_FOUR_ROWS = Layout("four rows to a word", "zero_points", (), (Digit("r", 1, 4),))

_PLAIN = Names("", "_scale", zero_points="_zero_point", groups="_g_idx")
_PACKED = Names("_packed", "_scale", zero_points="_zero_point", groups="_g_idx", shape="_shape")
_QDATA = Names("_qdata", "_scale", factor="_per_tensor_scale", zero_points="_zero_point")
_QWEIGHT = Names("qweight", "scales", "weight", zero_points="qzeros", groups="g_idx")
_CT = "compressed-tensors"


def _variants(base: Convention, *changes: Mapping[str, object]) -> list[Convention]:
    return [base, *(replace(base, **change) for change in changes)]  # type: ignore[arg-type]


def _nvfp4(name: str, container: str, names: Names, factor: str, sense: Sense = "multiplier") -> Convention:
    return Convention(name, container, (name,), replace(names, factor=factor), (_NVFP4,), sense, ("factor",))


_MODELOPT = replace(
    _nvfp4("modelopt", "ModelOpt", _PLAIN, "_scale_2"),
    writers=("modelopt", "quark"), codings=(_NVFP4_OR_32,), trait="scales in rows",
)  # fmt: skip
_SWIZZLED = {"scale_layout": _BLACKWELL, "trait": "swizzled scales"}
_COMFY = {"name": "comfyui", "container": "ComfyUI", "writers": ("comfyui",)}
_QUARK = {"container": "Quark", "writers": ("quark",)}
_TORCHAO = _variants(
    Convention("torchao", "torchao", ("torchao",), _QDATA, (MX, _NVFP4, _BYTES), trait="scales in rows"),
    {"name": "torchao-e2m3", "codings": (_E2M3,), "unpacked": True, "trait": "e2m3 elements"},
    {"name": "torchao-e3m2", "codings": (_E3M2,), "unpacked": True, "trait": "e3m2 elements"},
)
_GPTQ = Convention(
    "gptq", "GPTQ", ("gptq",), _QWEIGHT, (_UINT4,), needs=("zero_points",), data_layout=get_layout("gptq_value"),
    scale_layout=_BY_COLUMNS, zero_layout=get_layout("gptq_v1_zeros"), trait="zero points stored less 1",
)  # fmt: skip

# Of those that fit a header, the first is assumed.
CONVENTIONS: tuple[Convention, ...] = (
    *_variants(
        Convention("gpt-oss", "gpt-oss", ("mxfp4",), Names("_blocks", "_scales"), (MX,), blocked=True),
        {"names": Names(".blocks", ".scales")},
    ),
    *_variants(
        Convention(_CT, _CT, (_CT,), _PACKED, (MX, _E2M3)),
        {"codings": (_INT4,), "biased": True, "zero_layout": _EIGHT_ROWS, "trait": "4-bit elements"},
        {
            "name": f"{_CT}-int8", "codings": (_INT8,), "biased": True, "zero_layout": _FOUR_ROWS,
            "trait": "8-bit elements",
        },
    ),
    _nvfp4(_CT, _CT, _PACKED, "_global_scale", "divisor"),
    _nvfp4("modelopt", "ModelOpt", _PACKED, "_scale_2"),
    *_TORCHAO,
    *(
        replace(one, name=f"{one.name}-swizzled", scale_layout=_BLACKWELL, trait="swizzled scales")
        for one in _TORCHAO
    ),
    *_variants(
        _MODELOPT,
        {**_SWIZZLED, "name": "modelopt-swizzled", "writers": ("modelopt",), "codings": (_NVFP4,)},
        {
            **_SWIZZLED, **_COMFY, "codings": (_NVFP4,), "high_nibble_first": True,
            "trait": "swizzled scales, and the even element in the high nibble",
        },
        {
            "names": Names("", "_weight_scale", factor="_weight_scale_2"), "codings": (_NVFP4_OR_32, MX, _BYTES),
            "axis": -2, "data_layout": _BYTES_BY_COLUMNS, "scale_layout": _BY_COLUMNS,
        },
        {"names": _PLAIN, "codings": (Coding({"U8": "int4"}, FLOATS, _GROUPS),), "data_layout": _ROW_PAIRS},
    ),
    _nvfp4(_CT, _CT, _PLAIN, "_global_scale", "divisor"),
    _nvfp4("inkling", "Inkling", Names("", ".scale"), ".scale2"),
    *_variants(
        Convention(
            "plain", "safetensors", (_CT, "modelopt", "quark", "fp8"), _PLAIN,
            (MX, _FP8_BY_POWERS, _MXFP4_IN_I8, _BYTES), trait="scales in rows",
        ),
        {**_COMFY, "codings": (_BYTES,)},
        {**_COMFY, "codings": (_BYTES,), "names": Names("weight", "scale_weight", "weight")},
        {**_COMFY, **_SWIZZLED, "codings": (_MXFP8,)},
        {"name": "quark-e2m3", **_QUARK, "codings": (_E2M3,), "trait": "e2m3 elements"},
        {"name": "quark-e3m2", **_QUARK, "codings": (_E3M2,), "trait": "e3m2 elements"},
    ),
    *_variants(
        Convention("deepseek", "DeepSeek", ("fp8",), Names("", "_scale_inv"), _DEEPSEEK),
        {"names": Names("weight", "scale", "weight")},
    ),
    Convention(
        "mlx", "MLX", ("mlx",), Names("weight", "scales", "weight", factor="global_scale"),
        (
            Coding({"U32": "e2m1"}, E8M0, ("1x32",)),
            Coding({"U32": "e2m1"}, {"U8": "e4m3"}, ("1x16",)),
            Coding({"U32": "e4m3"}, E8M0, ("1x32",)),
        ),
        "amax",
    ),
    *_variants(
        _GPTQ,
        {
            "name": "gptq-v2", "writers": ("gptq_v2",), "zero_layout": get_layout("gptq_v2_zeros"),
            "trait": "zero points stored as they are",
        },
        {
            "name": "awq", "container": "AWQ", "writers": ("awq",), "data_layout": get_layout("awq_value"),
            "zero_layout": get_layout("awq_zeros"), "trait": "eight outputs to a word",
        },
    ),
)  # fmt: skip

NAMES = tuple(dict.fromkeys(convention.name for convention in CONVENTIONS))
