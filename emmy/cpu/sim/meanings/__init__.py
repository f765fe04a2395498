"""What each instruction does, after the PTX specification. Nothing here may import the lowering."""

from emmy.cpu.sim.meanings import arithmetic, atomics, barriers, loads, mbarriers, mma, tma, warps, wgmma
from emmy.cpu.sim.meanings.table import ARITHMETIC, MEANINGS

__all__ = [
    "ARITHMETIC",
    "MEANINGS",
    "arithmetic",
    "atomics",
    "barriers",
    "loads",
    "mbarriers",
    "mma",
    "tma",
    "warps",
    "wgmma",
]
