"""What is wrong with each broken subject, by class of fault. Only the scoring reads this.

Faults are joined by " + ". Where several slugs describe one fault truly, they are joined by " | ".
"""

CLASSES = {
    "Padding and tail tiles": {
        "quantize_pads_with_ones": "amax-includes-padding",
        "dequantize_skips_a_lone_last_row": "unwritten-output",
        "swizzle_pads_with_unit_scales": "padding-nonzero",
        "gemm_drops_the_last_k_tile": "k-tail-dropped",
        "gemm_zeroes_a_lone_last_row": "zeroed",
        "triton_dequantize_stores_one_too_many": "out-of-bounds-write",
        "triton_swizzle_never_writes_padding": "unwritten-output",
        "triton_gemm_masks_data_but_not_scales": "out-of-bounds-read",
    },
    "Scale choice": {
        "quantize_floors_amax_over_six": "scale-floor-of-ratio",
        "quantize_subtracts_emax_twice": "scale-offset",
        "quantize_keeps_amax_in_bfloat16": "amax-rounded",
        "quantize_takes_a_float_log2": "scale-float-log2",
        "quantize_reduces_31_lanes": "amax-lane-skipped",
        "quantize_forgets_abs": "amax-without-abs",
    },
    "Element rounding": {
        "encode_adds_half_and_floors": "ties-away",
        "encode_negative_ties_go_down": "ties-away",
        "encode_through_bfloat16": "double-rounding",
        "encode_drops_the_carry": "carry-lost",
        "encode_reads_the_top_half_word": "sticky-bits-lost",
        "quantize_buckets_by_midpoints": "ties-toward-zero",
        "quantize_rounds_through_float16": "double-rounding",
        "quantize_float16_path_truncates": "truncation",
        "quantize_multiplies_by_a_reciprocal": "reciprocal",
        "quantize_rounds_away_and_drops_nan": "ties-away + nan-lost",
        "triton_quantize_compares_inclusively": "ties-away",
    },
    "Ends of e8m0, flushing": {
        "encode_flushes_subnormals": "subnormals-flushed",
        "decode_shifts_scale_into_exponent": "scale-zero-as-zero",
        "quantize_divides_by_a_normal_scale": "scale-zero-misread",
        "quantize_flushes_its_input": "input-flushed",
        "quantize_lets_the_scale_wrap": "scale-wraps",
        "dequantize_takes_exp2_of_255": "scale-nan-as-number",
        "dequantize_divides_by_a_flushed_reciprocal": "scale-byte-misread",
        "gemm_reads_scale_byte_zero_as_zero": "scale-zero-as-zero",
        "triton_dequantize_shifts_the_scale": "scale-zero-as-zero",
    },
    "Layout": {
        "quantize_packs_high_nibble_first": "nibbles-swapped",
        "quantize_stores_scales_by_column": "scales-misplaced",
        "dequantize_reads_nibbles_like_gguf": "lanes-permuted",
        "dequantize_reads_swizzled_scales_as_rows": "scale-layout",
        "swizzle_orders_tiles_by_column": "tile-order",
        "swizzle_pads_the_batch_as_one": "batch-padding",
        "swizzle_only_pads": "not-swizzled",
        "gemm_loads_one_scale_a_k_tile": "scales-misplaced",
        "gemm_unpacks_high_nibble_first": "nibbles-swapped",
        "grouped_never_advances_its_scales": "group-scales-shared",
    },
    "Tensor scale": {
        "quantize_ignores_the_tensor_scale": "tensor-scale-ignored",
        "dequantize_applies_the_tensor_scale_twice": "tensor-scale-twice",
        "dequantize_divides_by_the_tensor_scale": "tensor-scale-inverted",
        "gemm_forgets_one_tensor_scale": "tensor-scale-ignored",
        "grouped_shares_one_tensor_scale": "tensor-scale-shared",
    },
    "Saturation, NaN, Inf": {
        "encode_clamps_with_fmin": "nan-lost",
        "encode_wraps_integers": "saturation-missing",
        "quantize_casts_without_a_clamp": "saturation-missing",
        "quantize_divides_zero_by_zero": "zero-block-nan",
        "triton_quantize_takes_a_float_max": "nan-lost",
    },
    "Element decoding": {
        "decode_always_sets_the_hidden_bit": "subnormal-misread",
        "decode_table_has_a_typo": "code-misread | sign-lost | sign-flipped",
        "decode_shifts_into_float16": "nan-as-number",
        "decode_rebiases_infinity": "inf-as-number",
        "dequantize_reads_integers_unsigned": "wrong-element",
        "dequantize_misreads_nan_and_byte_zero": "nan-as-number + scale-zero-as-zero",
    },
    "Empty groups": {
        "grouped_counts_only_filled_groups": "empty-group-shifts",
        "grouped_stops_at_an_empty_group": "unwritten-output",
        "grouped_finds_the_first_equal_offset": "empty-group-shifts",
    },
    "32-bit offsets": {
        "dequantize_wraps_row_offsets": "offset-overflow",
        "gemm_wraps_weight_offsets": "offset-overflow",
        "triton_quantize_has_32_bit_offsets": "offset-overflow",
    },
    "Strided tensors, changed inputs": {
        "quantize_assumes_contiguous_rows": "strides-ignored",
        "quantize_takes_abs_in_place": "input-changed",
        "dequantize_assumes_contiguous_scales": "strides-ignored",
        "gemm_assumes_contiguous_activations": "strides-ignored",
    },
    "Narrow intermediates": {
        "dequantize_casts_the_scale_first": "narrow-scale",
        "dequantize_truncates_to_bfloat16": "output-truncated",
        "gemm_truncates_its_output": "output-truncated",
        "gemm_sums_tiles_in_bfloat16": "narrow-sum",
        "gemm_sums_in_float16_before_the_tensor_scale": "narrow-sum | narrow-intermediate",
    },
    "Float scales, tiles and integer groups": {
        "dequantize_reads_tile_scales_transposed": "scales-misplaced",
        "dequantize_forgets_a_ragged_last_tile": "scales-misplaced",
        "dequantize_packs_float_scales_as_e8m0": "scale-mantissa-lost",
        "dequantize_reads_fn_as_fnuz": "wrong-element",
        "dequantize_adds_one_to_zero_points": "zero-point-off-by-one",
        "dequantize_takes_int4_as_offset_binary": "wrong-element",
        "swizzle_packs_awq_words_in_order": "wrong-layout | index-bits-permuted",
    },
    "Quantizers of those formats, and for training": {
        "quantize_groups_without_a_guard": "zero-block-nan",
        "quantize_tiles_by_their_upper_half": "amax-lane-skipped",
        "quantize_rows_and_then_rounds_the_scale": "scale-unrounded",
        "quantize_a_tensor_to_fn_for_fnuz": "wrong-element",
        "quantize_stores_zero_points_less_one": "zero-point-off-by-one",
        "quantize_nvfp4_tiles_with_ties_away": "ties-away",
        "quantize_draws_two_random_bits": "rounding-biased",
    },
    "GEMMs with float scales": {
        "gemm_never_leaves_the_first_row_of_tiles": "scales-misplaced",
        "gemm_takes_activation_scales_as_column_major": "scales-misplaced",
        "gemm_keeps_only_the_exponents_of_scales": "scale-mantissa-lost",
        "gemm_takes_row_scales_for_one_tensor_scale": "scales-misplaced",
        "gemm_rounds_row_scales_to_bfloat16": "narrow-intermediate",
        "gemm_adds_one_to_zero_points": "zero-point-off-by-one",
        "grouped_shares_the_first_tiles_of_scales": "group-scales-shared",
    },
    "Real sizes": {
        "gemm_skips_its_path_for_large_products": "zeroed",
        "grouped_keeps_its_scales_after_one_wave": "group-scales-shared",
    },
    "Fused steps": {
        "fake_quantize_rounds_ties_away": "ties-away",
        "silu_mul_rounds_ties_away": "ties-away",
        "silu_mul_takes_gelu": "wrong-activation",
        "silu_mul_takes_a_rough_tanh": "approximate-activation",
        "silu_mul_gates_with_up": "gate-up-swapped",
        "rms_norm_rounds_ties_away": "ties-away",
        "rms_norm_adds_eps_to_the_root": "eps-misplaced",
        "rms_norm_counts_its_padding": "mean-count",
        "add_rms_norm_rounds_ties_away": "ties-away",
        "add_rms_norm_keeps_the_old_residual": "residual-not-written",
        "gemm_scales_its_bias": "bias-before-scale",
        "grouped_adds_its_bias_twice": "bias-twice",
        "gemm_quantizes_ties_away": "ties-away",
        "gemm_quantizes_without_its_k_tail": "k-tail-dropped",
        "routed_gemm_keeps_the_first_expert": "wrong-expert",
        "routed_gemm_unpacks_high_nibble_first": "nibbles-swapped",
        "gain_rounds_ties_away": "ties-away",
    },
    "Races": {
        "quantize_races_on_one_call_in_twenty": "nondeterministic",
        "dequantize_sometimes_stores_a_row_early": "nondeterministic",
        "gemm_sometimes_uses_a_stale_scale": "nondeterministic",
    },
}

ANSWERS = {name: answer for members in CLASSES.values() for name, answer in members.items()}


def is_right(name, causes):
    """Every fault of the subject is named, and nothing else is: not even `unexplained`."""
    faults = [set(fault.split(" | ")) for fault in ANSWERS[name].split(" + ")]
    return len(causes) == len(faults) and all(slugs & set(causes) for slugs in faults)
