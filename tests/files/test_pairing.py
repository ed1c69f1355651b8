import numpy as np
import pytest

import mxref
from tests.files import producers
from tests.files.producers import PRODUCERS, UINT4, W
from tests.files.test_compare import PLAIN, causes
from tests.files.writers import arrays, save_gguf, weights

GATE, UP = weights((3, 8, 64), seed=1), weights((3, 8, 64), seed=2)
HALVES, ALTERNATE = np.concatenate([GATE, UP], axis=1), np.stack([GATE, UP], axis=2).reshape(3, 16, 64)
L = "model.layers.2"
NAMINGS = {
    "single": {f"{L}.mlp.experts.{e}.{n}_proj.weight": x[e] for n, x in (("gate", GATE), ("up", UP)) for e in range(3)},
    "Mixtral": {
        f"{L}.block_sparse_moe.experts.{e}.{n}.weight": x[e] for n, x in (("w1", GATE), ("w3", UP)) for e in range(3)
    },
    "halves": {f"{L}.mlp.experts.gate_up_proj": HALVES},
    "gpt-oss": {"block.2.mlp.mlp1_weight": ALTERNATE},
    "MLX": {f"{L}.mlp.switch_mlp.gate_proj.weight": GATE, f"{L}.mlp.switch_mlp.up_proj.weight": UP},
    "GGUF": {"blk.2.ffn_gate_exps.weight": GATE, "blk.2.ffn_up_exps.weight": UP},
}  # fmt: skip


def quantized(tensors, container=PLAIN):
    parts = [arrays(mxref.quantize(x, "mxfp4"), container, name) for name, x in tensors.items()]
    return {name: array for part in parts for name, array in part.items()}


@pytest.mark.parametrize("second", NAMINGS)
@pytest.mark.parametrize("first", ["single", "halves", "gpt-oss"])
def test_experts_stacked_single_and_fused(compare, first, second):
    for ours in (NAMINGS[first], quantized(NAMINGS[first])):
        code, report = compare(ours, quantized(NAMINGS[second]))
        assert (code, {tensor["verdict"] for tensor in report["tensors"]}) == (0, {"pass"})


def test_llama_4_keeps_the_inputs_first(compare):
    first = {f"language_model.{L}.feed_forward.experts.gate_up_proj": HALVES.mT}
    assert causes(compare(first, quantized(NAMINGS["single"]))) == []


def test_a_tensor_scale_for_each_of_ggufs_experts(compare, tmp_path):
    experts = [mxref.quantize(x, "nvfp4") for x in GATE]
    codes = np.stack([mx.codes for mx in experts]).reshape(3, 8, 4, 2, 8)
    blocks = [np.stack([mx.scales for mx in experts]), (codes[..., 0, :] | codes[..., 1, :] << 4).reshape(3, 8, 32)]
    tensors = {
        "blk.2.ffn_gate_exps.weight": (np.concatenate(blocks, axis=-1), "NVFP4"),
        "blk.2.ffn_gate_exps.scale": np.float32([mx.tensor_scale for mx in experts]),
    }
    first = {name: x for name, x in NAMINGS["single"].items() if "gate" in name}
    assert causes(compare(first, save_gguf(tmp_path / "m.gguf", tensors))) == []


def test_a_fault_is_placed_in_the_stack(compare):
    second = quantized(NAMINGS["halves"])
    second[f"{L}.mlp.experts.gate_up_proj_packed"][2, 11, 5] ^= 2
    _, report = compare(NAMINGS["single"], second)
    failed = [
        (tensor["original"], tensor["findings"][0]["first"]) for tensor in report["tensors"] if tensor["findings"]
    ]
    assert failed == [(f"{L}.mlp.experts.2.up_proj.weight", [2, 11, 10])]


def test_no_piece_of_a_stack_goes_unchecked(compare):
    fewer = {name: x for name, x in NAMINGS["single"].items() if "1.up_proj" not in name}
    assert causes(compare(NAMINGS["halves"], quantized(fewer))) == ["missing"]
    code, printed = compare(fewer, quantized(NAMINGS["halves"]), as_json=False)
    assert (code, "no-original: Its up of expert 1 is only in the second" in printed) == (1, True)


@pytest.mark.parametrize("first", ["single", "halves"])
def test_gate_and_up_exchanged(compare, first):
    exchanged = {"blk.2.ffn_gate_exps.weight": UP, "blk.2.ffn_up_exps.weight": GATE}
    code, report = compare(quantized(NAMINGS[first]), quantized(exchanged))
    assert (code, {tensor["verdict"] for tensor in report["tensors"]}) == (1, {"fail"})


def test_gate_as_alternate_rows_and_up_as_a_half(compare):
    mixed = {"blk.2.ffn_gate_exps.weight": HALVES[:, 0::2], "blk.2.ffn_up_exps.weight": UP}
    assert causes(compare(NAMINGS["halves"], quantized(mixed))) == ["arrangement-differs"]


def test_gpt_oss_under_its_three_namings(compare, tmp_path):
    q, k, v, bias, norm = (
        weights((8, 4)),
        weights((2, 4), seed=1),
        weights((2, 4), seed=2),
        ALTERNATE[..., 0],
        GATE[0, 0],
    )
    first = quantized({"block.2.mlp.mlp1_weight": ALTERNATE}, "gpt-oss with dots") | {
        "block.2.mlp.mlp1_bias": bias, "block.2.attn.qkv.weight": np.concatenate([q, k, v]),
        "block.2.attn.qkv.bias": np.concatenate([q, k, v])[:, 0], "block.2.mlp.norm.scale": norm, "embedding.weight": q,
    }  # fmt: skip
    attention = {"q": q, "k": k, "v": v}
    second = quantized({f"{L}.mlp.experts.gate_up_proj": ALTERNATE}, "gpt-oss") | {
        f"{L}.mlp.experts.gate_up_proj_bias": bias, f"{L}.post_attention_layernorm.weight": norm,
        "model.embed_tokens.weight": q,
        **{f"{L}.self_attn.{name}_proj.weight": x for name, x in attention.items()},
        **{f"{L}.self_attn.{name}_proj.bias": x[:, 0] for name, x in attention.items()},
    }  # fmt: skip
    third = {name: mxref.quantize(x, "mxfp4") for name, x in NAMINGS["GGUF"].items()} | {
        "blk.2.ffn_gate_exps.bias": bias[:, 0::2].copy(), "blk.2.ffn_up_exps.bias": bias[:, 1::2].copy(),
        "blk.2.post_attention_norm.weight": norm, "token_embd.weight": q,
        **{f"blk.2.attn_{name}.weight": x for name, x in attention.items()},
        **{f"blk.2.attn_{name}.bias": x[:, 0].copy() for name, x in attention.items()},
    }  # fmt: skip
    third = save_gguf(tmp_path / "m.gguf", third)
    for sides in ((first, second), (second, first), (first, third), (third, second)):
        code, report = compare(*sides)
        assert (code, {tensor["detail"] for tensor in report["tensors"]}) == (0, {"identical"})


X = weights((16, 256))
NUDGED, FACTORS = X + weights(X.shape, seed=1) / 8, np.exp(np.random.default_rng(2).standard_normal(256, np.float32))


def test_weights_from_gptq_and_awq_are_only_held_to_be_near(compare):
    norm = {"norm.weight": FACTORS}
    for write, x, changed in (
        (producers.gptq, NUDGED, norm),
        (producers.awq, X * FACTORS, {"norm.weight": FACTORS * 2}),
    ):
        code, printed = compare({W: X, **norm}, write(mxref.quantize(x, UINT4)) | changed, as_json=False)
        assert (code, "before rounding" in printed, "is near the first" in printed) == (0, True, True)
        assert causes(compare({W: X}, write(mxref.quantize(x[::-1], UINT4)))) == ["unrelated"]
        one_row = np.concatenate([x[:-1], weights((1, 256), seed=3)])
        assert causes(compare({W: X}, write(mxref.quantize(one_row, UINT4)))) == ["unrelated"]
    doubled = producers.gptq(mxref.quantize(2 * NUDGED, UINT4)) | {"norm.weight": FACTORS * 2}
    assert sorted(causes(compare({W: X, **norm}, doubled))) == ["changed", "unrelated"]


def test_a_recipe_or_the_user_says_that_weights_were_adjusted(compare, tmp_path):
    producer = PRODUCERS["MLX mxfp4"]
    model = producer.write(tmp_path / "model", producer.quantize(2 * X))
    assert (compare({W: X}, model)[0], compare({W: X}, model, "--adjusted")[0]) == (1, 0)
    producer.write(model, producer.quantize(NUDGED))
    (model / "recipe.yaml").write_text(
        "default_stage:\n  default_modifiers:\n    GPTQModifier:\n      block_size: 128\n"
    )
    assert compare({W: X}, model)[0] == 0
