"""Layers of real models. No constant or rule in `mxgpu` comes from those that are held out."""

import itertools
from typing import NamedTuple

import numpy as np

DENSE_ROWS = (1, 8, 24, 48, 100, 160, 300, 600, 1500, 4096)
GROUPED_ROWS = (8, 64, 256, 1024, 4096, 16384)


class Layer(NamedTuple):
    name: str
    groups: int | None
    n: int
    k: int
    held_out: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.k) if self.groups is None else (self.groups, self.n, self.k)

    @property
    def rows(self) -> tuple[int, ...]:
        return DENSE_ROWS if self.groups is None else GROUPED_ROWS

    def edges(self, rows: int) -> list[int]:
        """Where each group's rows start and end, when each row goes to a random group, as a router sends it."""
        groups = self.groups or 1
        return [0, *itertools.accumulate(np.random.default_rng(rows).multinomial(rows, [1 / groups] * groups).tolist())]


LAYERS = [
    Layer("Llama 3 8B, QKV", None, 6144, 4096),
    Layer("Llama 3 70B, QKV", None, 10240, 8192),
    Layer("DeepSeek V3, shared gate", None, 2048, 7168),
    Layer("Mistral NeMo, down", None, 5120, 14336, held_out=True),
    Layer("Qwen2.5 14B, gate and up", None, 27648, 5120, held_out=True),
    Layer("Gemma 3 12B, output", None, 3840, 4096, held_out=True),
    Layer("gpt-oss-20b, gate and up, padded", 32, 5888, 3072),
    Layer("Qwen3 30B-A3B, gate and up", 128, 1536, 2048),
    Layer("DBRX, down", 16, 6144, 10752, held_out=True),
    Layer("Hunyuan A13B, down", 64, 4096, 3072, held_out=True),
    Layer("OLMoE, gate and up", 64, 2048, 2048, held_out=True),
]


def layers_of(form: str, only_held_out: bool) -> list[Layer]:
    """`form` is "Dense" or "Grouped"."""
    layers = [layer for layer in LAYERS if (layer.groups is None) == (form == "Dense")]
    return [layer for layer in layers if layer.held_out or not only_held_out]
