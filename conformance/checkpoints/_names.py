"""Which tensor of one checkpoint stands for which of another, going by their names."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

# Transformers' name for a module of a Llama-like, GPT-2 or gpt-oss model: what llama.cpp makes of it.
_GGUF_NAMES = {
    "embed_tokens": ("token_embd",), "wte": ("token_embd",), "wpe": ("position_embd",), "lm_head": ("output",),
    "norm": ("output_norm",), "ln_f": ("output_norm",),
    "input_layernorm": ("attn_norm",), "ln_1": ("attn_norm",),
    "post_attention_layernorm": ("post_attention_norm", "ffn_norm"), "ln_2": ("ffn_norm",),
    **{f"self_attn.{part}_proj": (f"attn_{part}",) for part in "qkv"},
    **{f"self_attn.{part}_norm": (f"attn_{part}_norm",) for part in "qk"},
    "self_attn.o_proj": ("attn_output",), "self_attn.sinks": ("attn_sinks",),
    "attn.c_attn": ("attn_qkv",), "attn.c_proj": ("attn_output",), "mlp.c_fc": ("ffn_up",), "mlp.c_proj": ("ffn_down",),
    **{f"mlp.{part}_proj": (f"ffn_{part}",) for part in ("gate", "up", "down")},
    "mlp.router": ("ffn_gate_inp",), "mlp.experts.down_proj": ("ffn_down_exps",),
    "mlp.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
}  # fmt: skip
_TIED = {"lm_head": ("embed_tokens", "wte"), "output": ("embed_tokens", "wte", "token_embd")}


def short_name(name: str) -> str:
    return name.removeprefix("model.").removeprefix("transformer.").removesuffix(".weight")


def gguf_names(name: str) -> tuple[str, ...]:
    match = re.fullmatch(r"(?:(?:layers|h)\.(\d+)\.)?(.*?)([._]bias)?", short_name(name), re.DOTALL)
    assert match
    layer, module, bias = match.groups()
    return tuple(
        f"{f'blk.{layer}.' if layer else ''}{found}{'.bias' if bias else ''}" for found in _GGUF_NAMES.get(module, ())
    )


def may_be_left_out(name: str) -> bool:
    """Biases and masks are not quantized, and an output layer is often the embedding once more."""
    return name.endswith("bias") or short_name(name) in _TIED


def pairs(firsts: Sequence[str], seconds: Sequence[str], rename: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Each of `seconds` that has a counterpart, after `rename`, among `firsts`: (that counterpart, itself)."""
    exact = set(firsts)
    by_short, by_gguf = _unique(firsts, lambda name: [short_name(name)]), _unique(firsts, gguf_names)
    for second in seconds:
        name = rename(second)
        short = short_name(name)
        options: list[list[str | None]] = [
            [name if name in exact else None],
            [by_short.get(short)],
            [by_gguf.get(short)],
            [by_short.get(other) for other in gguf_names(name)],
            [by_short.get(other) for other in _TIED.get(short, ())],
        ]
        found = next((found for found in options if any(first is not None for first in found)), [])
        yield from ((first, second) for first in found if first is not None)


def _unique(names: Iterable[str], keys: Callable[[str], Iterable[str]]) -> dict[str, str | None]:
    """The name under each key, or None where two share it."""
    found: dict[str, str | None] = {}
    for name in names:
        for key in keys(name):
            found[key] = None if key in found else name
    return found
