"""The instruction table: every machine operation of the thread level, with its PTX spelling.

A thread program holds `const`, `for`, `if`, the element-wise kinds on scalars, and these. There a scalar belongs to
one thread, so an `if` may diverge. Shared addresses are i32 and global ones i64. A "word" is an i32 of raw bits.

An instruction with the attribute `guarded` has a bool as its last operand, and does nothing in threads where that is
false. If it has results, one value for each stands before the guard: what those threads get.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Attrs = dict[str, Any]
Spelling = Callable[[Attrs, list[str], list[str]], str]  # attributes, results, operands -> PTX


@dataclass(frozen=True)
class Instruction:
    spell: Spelling | None  # None where LLVM has its own way to say it
    needs: str | None = None  # a capability of the target
    effect: str = "memory"  # "none": may be moved, merged and removed; "ordered": stays in place; "memory": also fences
    in_place: bool = False  # the first operands are updated in their own registers, and come back as the results


INSTRUCTIONS: dict[str, Instruction] = {}


def _instruction(name: str, **properties: Any) -> Callable[[Spelling], Spelling]:
    def register(spell: Spelling) -> Spelling:
        INSTRUCTIONS[name] = Instruction(spell, **properties)
        return spell

    return register


def _plain(name: str, template: str, **properties: Any) -> None:
    """In a template, {r[i]} is a result, {x[i]} an operand, and any other name an attribute."""
    INSTRUCTIONS[name] = Instruction(lambda attrs, r, x: template.format(r=r, x=x, **attrs), **properties)


def _vector(registers: list[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def _width(attrs: Attrs) -> str:
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[attrs["bytes"]]


def _words(registers: list[str]) -> str:
    return _vector(registers) if len(registers) > 1 else registers[0]


# Where a thread is. `name` is tid.x, ctaid.x, ctaid.y, nctaid.x or cluster_ctarank.
INSTRUCTIONS["special"] = Instruction(None, effect="none")  # (; name) -> i32
INSTRUCTIONS["shared_base"] = Instruction(None, effect="none")  # () -> the address of dynamic shared memory
INSTRUCTIONS["zeros"] = Instruction(None, effect="none")  # (; bytes) -> the global address of that many
INSTRUCTIONS["tile"] = Instruction(None)  # (number): tells the simulator that a step of the grid begins
INSTRUCTIONS["printf"] = Instruction(None)  # (*i64 or f32; format), with %lld and %g

# (word) -> the same. What follows from it stays where it is: a rare path then holds no registers outside itself.
_plain("pin", "mov.b32 {r[0]}, {x[0]};", effect="ordered")

# Pairs of 16-bit values. The first is the low half.
_plain("pack", "mov.b32 {r[0]}, {{{x[0]}, {x[1]}}};", effect="none")  # (low, high) -> word
_plain("unpack", "mov.b32 {{{r[0]}, {r[1]}}}, {x[0]};", effect="none")  # (word) -> low, high
_plain("cvt.pack", "cvt.rn.{dtype}x2.f32 {r[0]}, {x[1]}, {x[0]};", effect="none")  # (f32 low, f32 high; dtype) -> word
_plain("add.mixed", "add.rn.f32.f16 {r[0]}, {x[0]}, {x[1]};", needs="mixed_add", effect="none")  # (f16, f32) -> f32

# Within a warp, all 32 lanes together.
_plain(
    "shfl", "shfl.sync.{mode}.b32 {r[0]}, {x[0]}, {lane}, 31, -1;", effect="ordered"
)  # (word; "bfly" or "idx", lane)
_plain("elect", "elect.sync _|{r[0]}, -1;", needs="tma", effect="ordered")  # () -> bool, true in one lane
_plain("bar.warp", "bar.warp.sync -1;")

# Barriers.
_plain("bar.sync", "bar.sync {id}, {threads};")
_plain("bar.all", "bar.red.and.pred {r[0]}, {id}, {threads}, {x[0]};")  # (bool) -> bool
# Relaxed: it publishes only what fence.mbarrier_init has released. A releasing arrive would drain all global stores.
_plain("cluster.sync", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", needs="multicast")
_plain("fence.proxy.async", "fence.proxy.async.shared::cta;", needs="tma")
_plain("fence.mbarrier_init", "fence.mbarrier_init.release.cluster;", needs="tma")
_plain("griddepcontrol.wait", "griddepcontrol.wait;", needs="dependent_launch")
_plain("griddepcontrol.launch_dependents", "griddepcontrol.launch_dependents;", needs="dependent_launch")
_plain("setmaxnreg", "setmaxnreg.{change}.sync.aligned.u32 {count};", needs="warp_roles")  # change: "inc" or "dec"

# mbarriers. The first operand is the barrier's address.
_plain("mbarrier.init", "mbarrier.init.shared::cta.b64 [{x[0]}], {count};", needs="tma")
_plain("mbarrier.arrive", "mbarrier.arrive.shared::cta.b64 _, [{x[0]}];", needs="tma")
_plain("mbarrier.arrive.expect_tx", "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{x[0]}], {bytes};", needs="tma")
_plain(  # (barrier, the rank of a block in the cluster)
    "mbarrier.arrive.remote",
    "{{ .reg .b32 far; mapa.shared::cluster.u32 far, {x[0]}, {x[1]}; "
    "<guard>mbarrier.arrive.shared::cluster.b64 _, [far]; }}",
    needs="multicast",
)
_plain(  # (barrier, parity). try_wait may time out, so it loops.
    "mbarrier.wait",
    "{{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [{x[0]}], {x[1]}; @!done bra WAIT; }}",
    needs="tma",
)


# Loads and stores of `bytes` = 1, 2, 4, 8 or 16 at address + `offset`. Less than a word is zero-extended, or cut.
def _memory(space: str) -> None:
    @_instruction(f"ld.{space}")
    def load(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (address) -> words
        return f"ld.{space}.{_width(attrs)} {_words(r)}, [{x[0]}+{attrs['offset']}];"

    @_instruction(f"st.{space}")
    def store(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (address, *words)
        return f"st.{space}.{_width(attrs)} [{x[0]}+{attrs['offset']}], {_words(x[1:])};"


_memory("global")
_memory("shared")
_plain("prefetch", "prefetch.global.L2 [{x[0]}+{offset}];")  # (address; offset)


@_instruction("atom.add")
def _atomic_add(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (global address, value; dtype, native) -> old value
    # The result is written last, since LLVM may give it the register of an operand.
    if attrs["dtype"] in ("i8", "u8"):  # retry a compare-and-swap on the word around it
        return (
            f"{{ .reg .b64 word; .reg .b32 bit, old, seen, sum; .reg .pred again; <skip> and.b64 word, {x[0]}, -4; "
            f"cvt.u32.u64 bit, {x[0]}; and.b32 bit, bit, 3; shl.b32 bit, bit, 3; ld.global.b32 old, [word]; "
            f"RETRY: mov.b32 seen, old; bfe.u32 sum, seen, bit, 8; add.s32 sum, sum, {x[1]}; "
            "bfi.b32 sum, sum, seen, bit, 8; atom.global.cas.b32 old, [word], seen, sum; "
            f"setp.ne.b32 again, old, seen; @again bra RETRY; bfe.u32 {r[0]}, old, bit, 8; SKIP: }}"
        )
    if not attrs["native"]:  # bf16 before sm_90: retry a compare-and-swap
        return (
            f"{{ .reg .b16 one, old, seen, sum; .reg .pred again; <skip> mov.b16 one, 0x3F80; "
            f"ld.global.b16 old, [{x[0]}]; RETRY: mov.b16 seen, old; fma.rn.bf16 sum, seen, one, {x[1]}; "
            f"atom.global.cas.b16 old, [{x[0]}], seen, sum; setp.ne.b16 again, old, seen; @again bra RETRY; "
            f"mov.b16 {r[0]}, old; SKIP: }}"
        )
    suffix = {"f16": "noftz.f16", "bf16": "noftz.bf16", "f32": "f32", "i32": "s32", "u32": "u32", "i64": "u64"}
    return f"atom.global.add.{suffix[attrs['dtype']]} {r[0]}, [{x[0]}], {x[1]};"


@_instruction("ldmatrix")
def _ldmatrix(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (address; offset, trans) -> 1, 2 or 4 words
    form = f"x{len(r)}{'.trans' * attrs['trans']}"
    return f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {_vector(r)}, [{x[0]}+{attrs['offset']}];"


@_instruction("stmatrix", needs="tma")
def _stmatrix(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (address, 1, 2 or 4 words; offset, trans)
    form = f"x{len(x) - 1}{'.trans' * attrs['trans']}"
    return f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [{x[0]}+{attrs['offset']}], {_vector(x[1:])};"


@_instruction("cp.async")
def _cp_async(attrs: Attrs, r: list[str], x: list[str]) -> str:
    # (shared address, global address, bytes to read; offset, bytes). Zeros fill the rest; `offset` is for shared.
    cache = "cg" if attrs["bytes"] == 16 else "ca"
    return f"cp.async.{cache}.shared.global [{x[0]}+{attrs['offset']}], [{x[1]}], {attrs['bytes']}, {x[2]};"


_plain("cp.async.commit", "cp.async.commit_group;")
_plain("cp.async.wait", "cp.async.wait_group {pending};")


def _bulk_load(form: str, operands: str, attrs: Attrs, x: list[str]) -> str:
    # (...[, i32 mask of blocks]; space: "cta" or "cluster", multicast)
    name = f"cp.async.bulk{form}.shared::{attrs['space']}.global.mbarrier::complete_tx::bytes"
    if attrs["multicast"]:
        return f"{{ .reg .b16 mask; cvt.u16.u32 mask, {x[-1]}; <guard>{name}.multicast::cluster {operands}, mask; }}"
    return f"{name} {operands};"


@_instruction("tma.load", needs="tma")
def _tma_load(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (shared address, map, barrier, *coordinates, ...)
    coordinates = x[3:-1] if attrs["multicast"] else x[3:]
    return _bulk_load(f".tensor.{len(coordinates)}d", f"[{x[0]}], [{x[1]}, {_vector(coordinates)}], [{x[2]}]", attrs, x)


@_instruction("bulk.load", needs="tma")
def _plain_bulk_load(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (shared, global, barrier, bytes, ...)
    return _bulk_load("", f"[{x[0]}], [{x[1]}], {x[3]}, [{x[2]}]", attrs, x)


@_instruction("tma.store", needs="tma")
def _tma_store(attrs: Attrs, r: list[str], x: list[str]) -> str:  # (shared address, map, *coordinates)
    return f"cp.async.bulk.tensor.{len(x) - 2}d.global.shared::cta.bulk_group [{x[1]}, {_vector(x[2:])}], [{x[0]}];"


_plain("tma.commit", "cp.async.bulk.commit_group;", needs="tma")
_plain("tma.wait_read", "cp.async.bulk.wait_group.read {pending};", needs="tma")
_plain("tensormap.prefetch", "prefetch.tensormap [{x[0]}];", needs="tma")


@_instruction("mma", effect="ordered")
def _mma(attrs: Attrs, r: list[str], x: list[str]) -> str:
    # (4 words of A, 2 of B, C; dtype) -> D. C and D are four f32, or two words of f16.
    acc, dtype = "f32" if len(r) == 4 else "f16", attrs["dtype"]
    operands = ", ".join(map(_vector, (r, x[:4], x[4:6], x[6:])))
    return f"mma.sync.aligned.m16n8k16.row.col.{acc}.{dtype}.{dtype}.{acc} {operands};"


@_instruction("wgmma", needs="wgmma", in_place=True)
def _wgmma(attrs: Attrs, r: list[str], x: list[str]) -> str:
    # (n/2 f32, A as an i64 descriptor or 4 words, B's descriptor; dtype, trans_a, trans_b, scale_d) -> n/2 f32.
    # The results are in flight: only another wgmma may take them before a wgmma.wait has covered their group.
    *a, b = x[len(r) :]
    flags = [attrs["scale_d"], 1, 1, *([attrs["trans_a"]] if len(a) == 1 else []), attrs["trans_b"]]
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * len(r)}k16.f32.{attrs['dtype']}.{attrs['dtype']}"
    return f"{name} {_vector(r)}, {_words(a)}, {b}, {', '.join(str(int(flag)) for flag in flags)};"


# The fence and the wait hand their operands on unchanged, so that LLVM cannot move a register's use across them.
_plain("wgmma.fence", "wgmma.fence.sync.aligned;", needs="wgmma", in_place=True)
_plain("wgmma.commit", "wgmma.commit_group.sync.aligned;", needs="wgmma")
_plain("wgmma.wait", "wgmma.wait_group.sync.aligned {pending};", needs="wgmma", in_place=True)
