"""Which tensor of one checkpoint stands for which of another, going by their names."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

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
# The same for the names of gpt-oss's first release, and for other spellings of a router and of fused projections.
_OTHER_NAMES = {
    "embedding": ("token_embd",), "unembedding": ("output",), "norm.scale": ("output_norm",),
    "attn.norm.scale": ("attn_norm",), "mlp.norm.scale": ("post_attention_norm",), "attn.out": ("attn_output",),
    "attn.sinks": ("attn_sinks",), "attn.qkv": ("attn_qkv",), "self_attn.qkv_proj": ("attn_qkv",),
    "mlp.mlp1": ("ffn_gate_exps", "ffn_up_exps"), "mlp.mlp2": ("ffn_down_exps",),
    "mlp.gate_up_proj": ("ffn_gate", "ffn_up"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    **dict.fromkeys(("mlp.gate", "block_sparse_moe.gate", "feed_forward.router"), ("ffn_gate_inp",)),
    **{
        f"mlp.{shared}.{part}_proj": (f"ffn_{part}_shexp",)
        for shared in ("shared_expert", "shared_experts") for part in ("gate", "up", "down")
    },
}  # fmt: skip
_EXPERT_PARTS = {
    "gate_proj": ("gate",), "up_proj": ("up",), "down_proj": ("down",), "gate_up_proj": ("gate", "up"),
    "w1": ("gate",), "w3": ("up",), "w2": ("down",), "w13": ("gate", "up"),
}  # fmt: skip
# What a fused tensor may be cut into.
_PARTS = {
    **{f"ffn_{part}{ending}": part for part in ("gate", "up") for ending in ("", "_exps")},
    **{f"attn_{part}": part for part in "qkv"},
}
_TIED = {"lm_head": ("embed_tokens", "wte"), "output": ("embed_tokens", "wte", "token_embd")}

_NAME = re.compile(r"(?:(.*?\.)??(layers|h|blk|block)\.([0-9]{1,9})\.)?(.*?)(?:_weight)?([._]bias)?", re.DOTALL)
_EXPERT = re.compile(
    r"(.*?)(?:(?:mlp|feed_forward|block_sparse_moe|ffn|moe)\.)?(?:experts|switch_mlp)\.(?:([0-9]{1,9})\.)?(\w{1,12})",
    re.DOTALL,
)


@dataclass(frozen=True)
class Role:
    """What a tensor is, in llama.cpp's terms. A fused one has several `modules`. A stack of experts has no `expert`."""

    scope: str
    layer: str | None
    modules: tuple[str, ...]
    expert: int | None
    is_bias: bool
    is_gguf: bool

    @property
    def parts(self) -> list[str]:
        return [_PARTS[module] for module in self.modules if module in _PARTS]


@dataclass(frozen=True)
class Cut:
    """The piece of a stacked or fused tensor that the other checkpoint keeps by itself."""

    expert: int | None = None
    part: str | None = None

    def __str__(self) -> str:
        return " of ".join(filter(None, [self.part, None if self.expert is None else f"expert {self.expert}"]))


WHOLE = Cut()


@dataclass(frozen=True)
class Link:
    first: str
    second: str
    cuts: tuple[Cut, Cut] = (WHOLE, WHOLE)


def short_name(name: str) -> str:
    return re.sub(r"^((model|transformer|language_model)\.)+", "", name).removesuffix(".weight")


def role_of(name: str) -> Role:
    match = _NAME.fullmatch(short_name(name))
    assert match
    scope, word, layer, module, bias = match.groups()
    scope, expert = scope or "", None
    modules = _GGUF_NAMES.get(module) or _OTHER_NAMES.get(module) or (module,)
    if (found := _EXPERT.fullmatch(module)) and found[3] in _EXPERT_PARTS:
        scope, expert = scope + found[1], int(found[2]) if found[2] else None
        modules = tuple(f"ffn_{part}_exps" for part in _EXPERT_PARTS[found[3]])
    elif modules == ("attn_qkv",):
        modules = ("attn_q", "attn_k", "attn_v")
    return Role(scope, layer, modules, expert, bool(bias), word == "blk")


def may_be_left_out(name: str) -> bool:
    """Biases and masks are not quantized, and an output layer is often the embedding once more."""
    return name.endswith("bias") or short_name(name) in _TIED


def links(firsts: Sequence[str], seconds: Sequence[str], rename: Callable[[str], str]) -> Iterator[Link]:
    """Each of `seconds` with the counterparts that it has, after `rename`, among `firsts`."""
    exact, by_short = set(firsts), _unique((short_name(name), name) for name in firsts)
    roles = {name: role_of(name) for name in firsts}
    by_role: dict[object, dict[int | None, str | None]] = {}
    for name, role in roles.items():
        for key in _keys(role):
            experts = by_role.setdefault(key, {})
            experts[role.expert] = None if role.expert in experts else name
    for second in seconds:
        name = rename(second)
        if first := name if name in exact else by_short.get(short_name(name)):
            yield Link(first, second)
            continue
        role, found = role_of(name), list[str | None]()
        for experts in (by_role.get(key, {}) for key in _keys(role)):
            found += experts.values() if role.expert is None else [experts.get(role.expert) or experts.get(None)]
        for first in dict.fromkeys(filter(None, found)):
            yield Link(first, second, (_cut(roles[first], role), _cut(role, roles[first])))
        if not any(found):
            tied = (by_short.get(other) for other in _TIED.get(short_name(name), ()))
            yield from (Link(first, second) for first in tied if first)


def _keys(role: Role) -> list[object]:
    return [(role.scope, role.layer, module, role.is_bias) for module in role.modules]


def _cut(role: Role, other: Role) -> Cut:
    is_fused = len(role.parts) > len(other.parts) == 1
    return Cut(other.expert if role.expert is None else None, other.parts[0] if is_fused else None)


def _unique(keyed: Iterable[tuple[str, str]]) -> dict[str, str | None]:
    """The name under each key, or None where two share it."""
    found: dict[str, str | None] = {}
    for key, name in keyed:
        found[key] = None if key in found else name
    return found
