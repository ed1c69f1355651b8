"""Reading access widths and matrix instructions out of PTX and AMDGCN."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance._compile.assembly import Access, accesses, matrix_instruction, narrowest, tile_bytes

LINES = {
    "@%p1 ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];": [(False, 128)],
    "ld.global.L1::evict_last.L2::cache_hint.v2.b64 {%rd1, %rd2}, [%rd3], %rd4;": [(False, 128)],
    "ld.volatile.global.b16 %rs1, [%rd1];": [(False, 16)],
    "ld.global.nc.u8 %rs1, [%rd1];": [(False, 8)],
    "st.global.v8.b32 [%rd1], {%r1, %r2, %r3, %r4, %r5, %r6, %r7, %r8};": [(True, 256)],
    "cp.async.cg.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 0x10, %r2;": [(False, 128)],
    "cp.async.ca.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 4, %r2;": [(False, 32)],
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r1], [%rd1];": [(False, 128)],
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1, {%r1, %r2}], [%r3];": [(True, 128)],
    "cp.async.bulk.commit_group;": [],
    "cp.async.bulk.prefetch.L2.global [%rd1], 64;": [],
    "ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%r5];": [],
    "ld.param.u64 %rd1, [kernel_param_0];": [],
    "\tglobal_load_dwordx4 v[0:3], v[4:5], off": [(False, 128)],
    "\tbuffer_load_ubyte_d16_hi v0, v1, s[0:3], 0 offen": [(False, 8)],
    "\tglobal_load_lds_dword v[0:1], off": [(False, 32)],
    "\tbuffer_store_short v0, v1, s[0:3], 0 offen": [(True, 16)],
    "\tscratch_store_dword off, v0, off": [],
    "\ts_load_dwordx2 s[0:1], s[0:1], 0x0": [],
}
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@seeded
@given(st.permutations(list(LINES)), st.text(st.characters(exclude_characters="._")))
def test_every_access_is_found_among_any_other_text(lines, noise):
    found = [(access.is_store, access.bits) for access in accesses(f"\n{noise}\n".join(lines))]
    assert found == [access for line in lines for access in LINES[line]]


def test_an_access_names_its_source_line():
    text = '.loc 2 17 4\n.loc 2 0 4\nld.global.b32 %r1, [%rd1];\n.file 1 "/a/b.py"\n.file 2 "/folder" "mine.py"'
    assert accesses(text) == [Access(False, 32, 4, "mine.py:17")]


IR = """
%0 = tt.load %p : !tt.ptr<f32> loc(#loc1)
%1 = tt.load %q, %mask : tensor<4096x!tt.ptr<i64>> loc(#loc2)
%2 = tt.load %r : tensor<128x4x!tt.ptr<i8>> loc(#loc7)
%3 = tt.load %s : tensor<128x8x!tt.ptr<bf16>, #blocked> loc(#loc4)
%4 = tt.load %t : !tt.ptr<bf16> loc(#loc4)
%5 = tt.load %u : !tt.ptr<tensor<64x64xf16>> loc(#loc5)
#loc6 = loc("scales"(#loc3))
#loc7 = loc(callsite(#loc6 at #loc4))
""" + "".join(f'#loc{n} = loc("/a/k.py":{n}:9)\n' for n in range(1, 6))


@seeded
@given(st.permutations(IR.splitlines()))
def test_tiles_are_measured_and_traced_to_their_lines(lines):
    expected = {"k.py:1": {0}, "k.py:2": {0}, "k.py:3": {512}, "k.py:4": {2048, 0}, "k.py:5": {float("inf")}}
    assert tile_bytes("\n".join(lines)) == expected


def stream(count, bits, source):
    return [Access(False, bits, bits // 8, source)] * count


@pytest.mark.parametrize(
    ("found", "bits"),
    [
        (stream(8, 128, "data") + stream(16, 8, "scales"), 128),
        (stream(1, 128, "data") + stream(2, 8, "scales") + stream(1, 32, "tensor scale"), 128),
        ([access for name in "abcdef" for access in stream(1, 128, name)] + stream(8, 16, "g"), 16),
        (stream(2, 128, "data") + stream(4, 64, "table"), 128),
        (stream(3, 128, "helper") + stream(3, 64, "helper"), 128),
        (stream(3, 128, "helper") + stream(24, 8, "helper"), 8),
        (stream(1, 32, "one element for each thread"), 32),
    ],
)
def test_scales_may_be_narrow_and_data_may_not(found, bits):
    assert narrowest(found, {"table": {0}, "helper": {2048, 1024}}, threads=128).bits == bits


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("wgmma.fence.sync.aligned;\nwgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16", "wgmma.mma_async"),
        ("tcgen05.mma.cta_group::1.kind::mxf4.block_scale.scale_vec::2X [%r1]", "tcgen05.mma.block_scale"),
        ("\tv_mfma_f32_32x32x8_bf16 v[0:15], v[0:1]", "v_mfma_f32_32x32x8_bf16"),
        ("fma.rn.f32 %f1, %f2, %f3, %f4;\nwgmma.commit_group.sync.aligned;", None),
    ],
)
def test_matrix_instructions(text, name):
    assert matrix_instruction(text) == name
