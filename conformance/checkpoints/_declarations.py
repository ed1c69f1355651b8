"""What a checkpoint says of itself: in its config files, its metadata and its marker tensors."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from conformance._core.errors import InputError
from conformance._files.io import read_text
from conformance.checkpoints._conventions import CONVENTIONS
from conformance.checkpoints._safetensors import MAX_INDEX_BYTES, parse_object, read_object
from conformance.checkpoints._stored import Stored, brief, opened
from conformance.checkpoints._tensor import read_array

_T = TypeVar("_T")
_MAX_DEPTH = 32
_MAX_MARKER_BYTES = 1 << 20
_WRITERS = {writer for convention in CONVENTIONS for writer in convention.writers}
_SAME_WRITERS = {"mxfp8": "fp8", "fbgemm_fp8": "fp8", "sparseml": "compressed-tensors"}
# The files that hold nothing but a quantization config, and whose they are.
_OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_COMFY_FORMATS = ("nvfp4", "mxfp8", "float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_TORCHAO_TYPES = ("MXTensor", "NVFP4Tensor", "Float8Tensor", "Int8Tensor")
# Methods that change the weights, or search for scales, before they round.
_ADJUSTING = re.compile(r"gptq|awq|smooth_?quant|auto[-_]?round|svd|_sq_|qronos|mse\b|imatrix", re.IGNORECASE)
_ROTATING = re.compile(r"quarot|spinquant|quip|rotation", re.IGNORECASE)
ROTATION = "a rotation"
# These also move a factor between each layer and the one before it, norms included.
RESCALING = re.compile(r"awq|smooth|svd|sq|rotation", re.IGNORECASE)


@dataclass(frozen=True)
class Declaration:
    """`foreign` names a scheme that mxcheck does not know. If it `is_unreadable`, even a header that fits misleads.

    `method` names what changed the weights before they were rounded.
    """

    writer: str | None = None
    blocks: tuple[str, ...] = ()
    element: str | None = None
    swizzled: bool | None = None
    foreign: str | None = None
    is_unreadable: bool = False
    method: str | None = None
    # Quark's FP6 element for each pattern of layers.
    elements: tuple[tuple[str, str | None], ...] = ()


@dataclass(frozen=True)
class _Section:
    """A JSON object, whose values are checked as they are asked for."""

    content: Mapping[str, Any]
    source: str

    def get(self, key: str, kind: type[_T]) -> _T | None:
        value = self.content.get(key)
        if value is None or type(value) is kind:
            return value
        expected = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}[kind]
        raise InputError(f"{self.source}: {brief(key)} is {brief(value)}; expected {expected}")

    def section(self, key: str) -> "_Section":
        return _Section(self.get(key, dict) or {}, self.source)

    def everywhere(self) -> Iterator["_Section"]:
        """This object and all that are inside it."""
        yield self
        for value in self.content.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict):
                    yield from _Section(item, self.source).everywhere()


class Declarations:
    def __init__(self, folder: Path, arrays: Mapping[str, Stored]) -> None:
        self._arrays = arrays
        has_configs = any(array.metadata is not None for array in arrays.values())
        self.whole = _of_folder(folder) if has_configs else Declaration()
        self._files: dict[Path, tuple[Declaration, _Section]] = {}

    def of(self, data: Stored) -> Declaration:
        """What is said of the tensor whose elements are `data`."""
        if data.path not in self._files:
            self._files[data.path] = self._of_file(data)
        declared, comfy_layers = self._files[data.path]
        module = data.name.rpartition(".")[0]
        if marker := self._arrays.get(f"{module}.comfy_quant"):
            return _comfy(_marker(marker))
        if module in comfy_layers.content:
            return _comfy(comfy_layers.section(module))
        if data.name.endswith("_qdata") and (note := _metadata(data, torchao_name(data.name))).content:
            return _torchao(note)
        element = next((one for layers, one in declared.elements if fnmatch.fnmatchcase(module, layers)), None)
        return replace(declared, element=element) if element else declared

    def _of_file(self, data: Stored) -> tuple[Declaration, _Section]:
        config, comfy = _metadata(data, "quantization_config"), _metadata(data, "_quantization_metadata")
        # ModelOpt writes ComfyUI's table of layers too, but keeps its own order of nibbles.
        if config.content and (declared := _of_config(config, None)).writer:
            return declared, _Section({}, "")
        if comfy.content:
            return Declaration("comfyui"), comfy.section("layers")
        is_mlx = (data.metadata or {}).get("format") == "mlx"
        return replace(self.whole, writer="mlx") if is_mlx else self.whole, comfy


def torchao_name(stored_name: str) -> str:
    """torchao keeps P.weight as P._weight_qdata, and describes it in the metadata under the first name."""
    module, dot, leaf = stored_name.removesuffix("_qdata").rpartition(".")
    return module + dot + leaf.removeprefix("_")


def _of_folder(folder: Path) -> Declaration:
    config, found = _file(folder / "config.json"), []
    found.append(_of_config(config.section("quantization"), "mlx"))
    for holder in (config, config.section("text_config")):
        found += [_of_config(holder.section(key), None) for key in ("quantization_config", "compression_config")]
    found += [_of_config(_file(folder / name), writer) for name, writer in _OWN_FILES.items()]
    declared = next((one for one in found if one.writer or one.foreign), Declaration())
    methods = [one.method for one in found]
    if (recipe := folder / "recipe.yaml").exists():
        with opened(recipe):
            methods.append(_method(re.findall(r"(\w+)Modifier\b", read_text(recipe, MAX_INDEX_BYTES))))
    return replace(declared, method=_widest(filter(None, methods)))


def _of_config(config: _Section, usual_writer: str | None) -> Declaration:
    if not config.content:
        return Declaration()
    stated = (config.get("quant_method", str) or usual_writer or "").lower()
    writer, variant = _SAME_WRITERS.get(stated, stated), None
    if writer.startswith("modelopt") or "quant_algo" in config.content:
        writer = "modelopt"
    elif writer == "gptq":
        variant = (config.get("checkpoint_format", str) or config.get("format", str) or writer).lower()
        writer, variant = (variant, None) if variant in _WRITERS else (writer, variant)
    elif writer == "awq" and (version := (config.get("version", str) or "gemm").lower()) != "gemm":
        variant = version
    foreign = f"{stated} {variant}" if variant else None if writer in _WRITERS else stated or None
    sections = list(config.everywhere())
    words = [stated, *(str(one.content.get("quant_algo")) for one in sections)]
    for weights in (one.content["weights"] for one in sections if isinstance(one.content.get("weights"), dict)):
        words += [str(weights.get("observer")), "gptq" if weights.get("actorder") else ""]
    words += [str(step.get("name")) for step in config.get("algo_config", list) or () if isinstance(step, dict)]
    words += [ROTATION] if config.content.get("transform_config") else []
    return Declaration(
        writer if writer in _WRITERS else None,
        tuple(dict.fromkeys(block for one in sections for block in _blocks(one))),
        foreign=foreign,
        method=_method(words),
        elements=_quark_elements(config),
    )


def _method(words: list[str]) -> str | None:
    if any(map(_ROTATING.search, words)):
        return ROTATION
    return _widest(match[0].strip("_").upper() for word in words if (match := _ADJUSTING.search(word)))


def _widest(methods: Iterable[str]) -> str | None:
    """The one that changes most."""
    return max(methods, key=lambda method: (method == ROTATION, bool(RESCALING.search(method))), default=None)


def _blocks(section: _Section) -> Iterator[str]:
    is_tiled = isinstance(section.content.get("group_size"), list)
    for key in () if is_tiled else ("group_size", "q_group_size"):
        if 0 < (size := section.get(key, int) or 0) < 1 << 32:
            yield f"1x{size}"
    for key in ("weight_block_size", "block_structure", *(["group_size"] if is_tiled else [])):
        if (tile := section.content.get(key)) is None:
            continue
        # Older compressed-tensors configs have "128x128".
        sizes = tile if isinstance(tile, list) else str(tile).split("x")
        if not re.fullmatch(r"[1-9][0-9]{0,8}x[1-9][0-9]{0,8}", block := "x".join(map(str, sizes))):
            raise InputError(f"{section.source}: {key!r} is {brief(tile)}; expected two positive sizes")
        yield block


def _quark_elements(config: _Section) -> tuple[tuple[str, str | None], ...]:
    def element(layer: _Section) -> str | None:
        weight = layer.content.get("weight")
        dtype = _Section(weight, layer.source).get("dtype", str) if isinstance(weight, dict) else None
        return dtype.removeprefix("fp6_") if dtype in ("fp6_e2m3", "fp6_e3m2") else None

    layers = config.section("layer_quant_config")
    listed = [(pattern, layers.section(pattern)) for pattern in layers.content]
    listed += [
        ("*", config.section("layer_type_quant_config").section("Linear")),
        ("*", config.section("global_quant_config")),
    ]
    elements = tuple((pattern, element(layer)) for pattern, layer in listed if layer.content)
    return elements if any(one for _, one in elements) else ()


def _comfy(layer: _Section) -> Declaration:
    format = layer.get("format", str)
    is_rotated = any(one.content.get("convrot") for one in layer.everywhere())
    if is_rotated or format not in (*_COMFY_FORMATS, None):
        return Declaration(foreign=f"ComfyUI's {format}{' with a rotation' if is_rotated else ''}", is_unreadable=True)
    return Declaration("comfyui")


def _torchao(note: _Section) -> Declaration:
    if (kind := note.get("_type", str)) not in (*_TORCHAO_TYPES, None):
        return Declaration(foreign=f"torchao's {kind}", is_unreadable=True)
    data = note.section("_data")
    dtype, block = data.content.get("elem_dtype"), data.content.get("block_size")
    sizes = block[-2:] if isinstance(block, list) else [1, block]
    is_block = len(sizes) == 2 and all(type(size) is int and 0 < size < 1 << 32 for size in sizes)
    return Declaration(
        "torchao",
        ("{}x{}".format(*sizes),) if is_block and kind in _TORCHAO_TYPES[:2] else (),
        dtype.removeprefix("fp6_") if dtype in ("fp6_e2m3", "fp6_e3m2") else None,
        bool(data.get("is_swizzled_scales", bool)),
    )


def _file(path: Path) -> _Section:
    return _Section(read_object(path, _MAX_DEPTH) if path.exists() else {}, str(path))


def _metadata(data: Stored, key: str) -> _Section:
    text, source = (data.metadata or {}).get(key), f"{data.path}: the metadata {brief(key)}"
    return _Section(parse_object(text, source, _MAX_DEPTH) if isinstance(text, str) else {}, source)


def _marker(marker: Stored) -> _Section:
    source = f"{marker.path}: the marker {brief(marker.name)}"
    if marker.dtype != "U8" or marker.size > _MAX_MARKER_BYTES:
        raise InputError(f"{source} is {marker.dtype} {list(marker.shape)}; expected a short JSON text in U8")
    return _Section(parse_object(read_array(marker).tobytes().decode(errors="replace"), source, _MAX_DEPTH), source)
