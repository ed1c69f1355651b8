"""The PTX in which the Hopper kernel's warps multiply their way through the steps of one job.

It is PTX because Triton's wgmma takes only powers of two as a tile's height, and because ptxas makes every product wait
for the last if a branch comes between decoding and multiplying. Here four fragments are in registers at a time, and
each is decoded while the others are multiplied, from one step into the next.

A step is taken in turns: one for each chunk of K and, if a warp has two bands of 16 columns, for each half of the tile.
"""

import functools
from collections.abc import Sequence

from mxgpu._gemm.config import HOPPER_WEIGHTS, LINE, GemmConfig, halves
from mxgpu._gemm.hopper_decode import DECODERS, SHORTCUTS, TEMPORARIES, Decoder, Fragment
from mxgpu._gemm.hopper_ring import EMPTY, FULL, JOB, ring_of

# After the sums come the slot, the phase, the steps, and the three numbers that say which bytes are this thread's.
_NUMBERS = 6
_PACK = 4  # each tensor gives a thread that many operands
_FENCE, _COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
_HAND_BACK = f"@owes mbarrier.arrive.shared::cta.b64 _, [previous + {EMPTY}];"


def _names(stem: str, count: int, first: int = 0) -> list[str]:
    return [f"{stem}{index}" for index in range(first, first + count)]


def _vector(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"


def _load(names: Sequence[str], address: str, offset: int) -> str:
    width = f".v{len(names)}" if len(names) > 1 else ""
    return f"ld.shared{width}.b32 {_vector(names)}, [{address} + {offset}];"


def _wait(in_flight: int) -> str:
    return f"wgmma.wait_group.sync.aligned {in_flight};"


def _uniform(name: str, value: str) -> str:
    """Shows ptxas that a warp's lanes agree, as they must on what goes into a matrix descriptor."""
    return f"shfl.sync.idx.b32 {name}, {value}, 0, 31, -1;"


def _matrix_descriptor(name: str, address: str, offset: int) -> str:
    """Of swizzled lines, with 1,024 bytes from each eight to the next."""
    return f"shr.u32 t, {address}, 4; add.u32 t, t, {offset // 16}; mov.b64 {name}, {{t, 0x40000040}};"


class _Loop:
    def __init__(self, config: GemmConfig) -> None:
        self.ring, self.kind = ring_of(config), HOPPER_WEIGHTS[config.kernel]
        self.rows, self.halves, self.is_fp8 = config.block_m, halves(config), config.kernel == "hopper_fp8"
        self.turns, self.sums = self.ring.chunks * self.halves, self.halves * self.rows // 2
        self.regions = {"a": self.ring.activations, "b": self.ring.weights, "scales": self.ring.scales}

    def text(self) -> str:
        slot, phase, steps, *mine = (f"${2 * self.sums + _PACK * index}" for index in range(_NUMBERS))
        lines = [
            TEMPORARIES,
            ".reg .b32 slot, phase, steps, lane, part, base, controls, previous; .reg .b64 left, right;",
            ".reg .b32 a, b, scales, first_a, first_b, first_scales, all_scales; .reg .pred p, leads, owes;",
            f".reg .b32 pair<16>, word<{8 * self.turns}>, scale<{2 * self.turns}>, any<4>;",
            *(_uniform("slot", slot), _uniform("phase", phase), _uniform("steps", steps)),
            *self._first_addresses(*mine),
            *self._slot_addresses(),
            # The job that Triton read must be where this expects it, or the ring does not start the shared memory.
            f"ld.shared.b32 t, [controls + {JOB}]; setp.ne.u32 p, t, steps; @p trap;",
            "setp.eq.u32 leads, lane, 0; mov.pred owes, 0; mov.b32 previous, controls;",
            "STEP:",
            *self._slot_addresses(),
            f"WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [controls + {FULL}], phase; @!p bra.uni WAIT;",
            *self._step(),
            "mov.b32 previous, controls; mov.pred owes, leads;",
            f"add.u32 slot, slot, 1; setp.eq.u32 p, slot, {self.ring.stages};",
            "@p mov.b32 slot, 0; @p xor.b32 phase, phase, 1;",
            "sub.u32 steps, steps, 1; setp.gt.s32 p, steps, 0; @p bra.uni STEP;",
            _wait(0),
            _HAND_BACK,
        ]
        return "{" + "\n".join(lines) + "}"

    def _first_addresses(self, part: str, data: str, scales: str) -> list[str]:
        """Of what this thread reads in the first stage."""
        lines = ["mov.u32 base, global_smem; mov.u32 lane, %laneid;"]
        lines.append(_uniform("part", part) if self.ring.parts > 1 else "mov.b32 part, 0;")
        for name, region in self.regions.items():
            lines.append(f"mad.lo.u32 t, part, {region.size}, base; add.u32 first_{name}, t, {region.start};")
        if self.kind == "bf16":
            return [*lines, _uniform("t", data), "add.u32 first_b, first_b, t;"]
        return [
            *lines,
            f"mad.lo.u32 all_scales, lane, {min(self.ring.scales.size // 32, 16)}, first_scales;",
            f"add.u32 first_b, first_b, {data}; add.u32 first_scales, first_scales, {scales};",
        ]

    def _slot_addresses(self) -> list[str]:
        lines = [f"mad.lo.u32 t, slot, {LINE}, base; add.u32 controls, t, {self.ring.controls};"]
        for name, region in self.regions.items():
            lines.append(f"mad.lo.u32 {name}, slot, {self.ring.parts * region.size}, first_{name};")
        return lines

    def _step(self) -> list[str]:
        """The step before it is handed back as soon as its last product is known to be done."""
        if self.kind == "bf16":
            first, *others = (self._products(turn, range(4)) for turn in range(self.turns))
            return [first, _wait(1), _HAND_BACK, *others]
        usual = self._decoding(DECODERS[self.kind])
        if self.kind not in SHORTCUTS:
            return [*self._loads(0), *usual]
        short = ["@p bra.uni LARGE;", *self._decoding(SHORTCUTS[self.kind]), "bra.uni DONE;"]
        return [*self._loads(0), *self._any_scale_large(), *short, "LARGE:", *usual, "DONE:"]

    def _any_scale_large(self) -> list[str]:
        """Sets p. Each warp looks at all the scales, since a warpgroup must go one way."""
        size = self.ring.scales.size
        words = _names("any", min(size // LINE, 4))
        lines = [f"mad.lo.u32 t, slot, {self.ring.parts * size}, all_scales; mov.b32 k, 0;"]
        for offset in range(0, size, 4 * LINE):
            lines += [_load(words, "t", offset), *(f"or.b32 k, k, {word};" for word in words)]
        return [*lines, "and.b32 k, k, 0x80808080; setp.ne.u32 p, k, 0; vote.sync.any.pred p, p, -1;"]

    def _fragment(self, turn: int, place: int) -> Fragment:
        data = _names("word", 4 * self.ring.data_lines // self.ring.chunks, 8 * turn)
        scales = _names("scale", self.ring.pairs // self.ring.chunks, 2 * turn)
        return Fragment(place, data, scales, _names("pair", 4, 4 * place))

    def _loads(self, turn: int) -> list[str]:
        """Four words from each line of the data, and one from each pair of blocks' scales."""
        (chunk, half), (_, data, scales, _) = divmod(turn, self.halves), self._fragment(turn, 0)
        lines, pair_bytes = len(data) // 4, self.ring.pair_bytes
        data_at = half * self.ring.weights.size // 2 + chunk * lines * LINE
        scales_at = half * self.ring.scales.size // 2 + chunk * len(scales) * pair_bytes
        return [
            *(_load(data[4 * line : 4 * line + 4], "b", data_at + line * LINE) for line in range(lines)),
            *(_load([word], "scales", scales_at + pair * pair_bytes) for pair, word in enumerate(scales)),
        ]

    def _decoding(self, decoder: Decoder) -> list[str]:
        # Short products go in twos, as they would not pay for a wait each.
        together = 2 if self.rows < 96 else 1
        lines = []
        for turn in range(self.turns):
            for first in range(0, 4, together):
                places = range(first, first + together)
                lines.append(_wait(4 // together - 1))
                if turn == 0 and places[-1] == 3:
                    lines.append(_HAND_BACK)
                if first == 0 and turn + 1 < self.turns:
                    lines += self._loads(turn + 1)
                for place in places:
                    lines += decoder(self._fragment(turn, place))
                lines.append(self._products(turn, places))
        return lines

    def _products(self, turn: int, places: Sequence[int]) -> str:
        """Starts them as one group."""
        chunk, half = divmod(turn, self.halves)
        sums = _vector(_names("$", self.rows // 2, half * self.rows // 2))
        types = "k32.f32.e4m3.e4m3" if self.is_fp8 else "k16.f32.bf16.bf16"
        lines = [_FENCE]
        for place in places:
            lines.append(_matrix_descriptor("right", "a", chunk * self.rows * LINE + 32 * place))
            # The ones say to add and to negate nothing. A zero says that a 16-bit operand in memory is not transposed.
            if self.kind == "bf16":
                lines.append(_matrix_descriptor("left", "b", half * self.ring.weights.size // 2 + 32 * place))
                operands = "left, right, 1, 1, 1, 0, 0"
            else:
                operands = (
                    f"{_vector(self._fragment(turn, place).results)}, right, 1, 1, 1{'' if self.is_fp8 else ', 0'}"
                )
            lines.append(f"wgmma.mma_async.sync.aligned.m64n{self.rows}{types} {sums}, {operands};")
        return "\n".join([*lines, _COMMIT])


@functools.cache
def loop_of(config: GemmConfig) -> tuple[str, str]:
    """The text and its constraints."""
    loop = _Loop(config)
    constraints = ["=f"] * loop.sums + _names("", loop.sums) + ["r"] * _PACK * _NUMBERS + ["~{memory}"]
    return loop.text(), ",".join(constraints)
