"""One row for each schedule that Emmy can produce. Passes ask a row what it can do."""

from collections.abc import Set
from dataclasses import dataclass, replace

from emmy.errors import EmmyError
from emmy.ir.machine import TensorCore


@dataclass(frozen=True)
class Target:
    """What a GPU can do, and its limits. The counts and rates are those of the row's usual card."""

    name: str
    card: str
    arch: str  # the PTX target; it differs from `name` where this schedule runs on another card
    capabilities: frozenset[str]
    tensor_core: TensorCore  # for 16-bit operands
    sms: int
    shared_bytes: int  # for one block
    l2_bytes: int
    dram_bytes_per_second: float
    clock_hz: float
    f32_flops_per_clock: int  # for one SM: 16-bit operands, FP32 accumulation
    f16_flops_per_clock: int  # the same with FP16 accumulation

    def has(self, capability: str) -> bool:
        assert capability in CAPABILITIES, capability
        return capability in self.capabilities

    def without(self, capabilities: Set[str]) -> "Target":
        return replace(self, capabilities=self.capabilities - capabilities)

    def on(self, card: "Target") -> "Target":
        """This schedule, in the instruction set of another card."""
        missing = sorted((self.capabilities & _WITHOUT_FALLBACK) - card.capabilities)
        if missing:
            raise EmmyError(
                f"target={self.name!r} needs {' and '.join(missing)}, which this GPU ({card.card}) lacks. "
                f"Use target={card.name!r}, or device='cpu'."
            )
        return replace(
            self,
            arch=card.arch,
            capabilities=self.capabilities & card.capabilities,
            shared_bytes=min(self.shared_bytes, card.shared_bytes),
        )


CAPABILITIES = {
    "tma": "bulk tensor copies, with the mbarrier byte counts, elect and stmatrix that came with them",
    "dependent_launch": "a grid may start its set-up before the previous one has ended",
    "atomic_bf16": "atom.add on bf16",
    "clusters": "blocks run in clusters, and can write each other's shared memory",
    "packed_bf16": "add, sub and mul on pairs of bf16",
    "vector_atomics": "red.add on 8 or 16 bytes of floats",
    "mixed_add": "add.f32.f16",
    "fp8_conversions": "cvt between pairs of FP8 and wider floats",
    "int8_products": "mma.sync and wgmma on i8 and u8",
    "fp8_mma": "mma.sync on FP8, with Ada's arithmetic",
    "fp8_wgmma": "wgmma on FP8",
    "block_scales": "mma.sync on FP8 and FP4, with a scale for every few values",
    "wgmma": "asynchronous warpgroup products",
    "warp_roles": "a producer warp pays off, and setmaxnreg hands its registers to the others",
    "multicast": "one TMA load fills the shared memory of several blocks in a cluster",
}
_WITHOUT_FALLBACK = frozenset({"tma", "wgmma"})
# No RTX card has confirmed the CPU's model of these. Each card tries them before it uses them, and can do without.
UNCONFIRMED = frozenset({"fp8_conversions", "int8_products", "fp8_mma", "block_scales"})

_AMPERE_CORE = TensorCore(products=8, fraction_bits=24, lowest_exponent_f32=-132, lowest_exponent_f16=-20)
_HOPPER_CORE = TensorCore(products=16, fraction_bits=25, lowest_exponent_f32=-133, lowest_exponent_f16=-21)
_AMPERE = frozenset({"int8_products"})
_ADA = _AMPERE | {"fp8_conversions", "fp8_mma"}
_SINCE_HOPPER = _AMPERE | {"tma", "dependent_launch", "atomic_bf16", "clusters", "packed_bf16", "vector_atomics"}
_SINCE_HOPPER |= {"fp8_conversions"}
_HOPPER = _SINCE_HOPPER | {"wgmma", "warp_roles", "multicast", "fp8_wgmma"}
_BLACKWELL = _SINCE_HOPPER | {"mixed_add", "block_scales"}
_MB = 1 << 20

TARGETS = {
    row.name: row
    for row in (
        Target("sm_80", "A100", "sm_80", _AMPERE, _AMPERE_CORE, 108, 166_912, 40 * _MB, 2039e9, 1.41e9, 2048, 2048),
        Target("sm_86", "RTX 3090", "sm_86", _AMPERE, _AMPERE_CORE, 82, 101_376, 6 * _MB, 936e9, 1.70e9, 512, 1024),
        Target("sm_89", "RTX 4090", "sm_89", _ADA, _AMPERE_CORE, 128, 101_376, 72 * _MB, 1008e9, 2.52e9, 512, 1024),
        Target("sm_90a", "H100", "sm_90a", _HOPPER, _HOPPER_CORE, 132, 232_448, 50 * _MB, 3350e9, 1.75e9, 4096, 4096),
        Target(
            "sm_120", "RTX 5090", "sm_120", _BLACKWELL, _HOPPER_CORE, 170, 101_376, 96 * _MB, 1792e9, 2.41e9, 512, 1024
        ),
    )
}
DEFAULT_TARGET = "sm_120"


def target_for_card(
    name: str, major: int, minor: int, sms: int, shared_bytes: int, l2_bytes: int = 0, dram_bytes_per_second: float = 0
) -> Target:
    """The nearest schedule that a card can run, with the card's own figures. For one that is 0, the row's stays."""
    capability = 10 * major + minor
    if capability < 80:
        raise EmmyError(
            f"this GPU ({name}) has compute capability {major}.{minor}, and Emmy needs 8.0 or later. Use device='cpu'."
        )
    if capability == 90:
        row = TARGETS["sm_90a"]
    elif capability >= 120:  # the block-scaled instructions belong to one family, which sm_121 is in
        row = TARGETS["sm_120"] if major == 12 else TARGETS["sm_120"].without({"block_scales"})
    elif capability > 90:
        # PTX for sm_120 does not load on sm_100, and PTX for sm_90a loads nowhere else.
        row = replace(TARGETS["sm_120"], arch="sm_90", capabilities=_SINCE_HOPPER)
    else:
        row = TARGETS[f"sm_{max(known for known in (80, 86, 89) if known <= capability)}"]
    return replace(
        row,
        card=name,
        sms=sms,
        shared_bytes=min(shared_bytes, row.shared_bytes),
        l2_bytes=l2_bytes or row.l2_bytes,
        dram_bytes_per_second=dram_bytes_per_second or row.dram_bytes_per_second,
    )
