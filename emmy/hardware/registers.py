"""The register file, which is the same on every target."""

from emmy.ir.layout import LANES

REGISTER_FILE = 1 << 16  # in one SM
SPARE_REGISTERS = 32  # the fewest that a thread's addresses, counters and operands get by with
MANY_PRODUCTS = 5  # in one step, from which their addresses are too many to hold
_MOST_REGISTERS = 255
_PARTITIONS = 4  # each warp lives in one of an SM's quarters
_BESIDE_WGMMA = 26  # ptxas refuses a wgmma unless a thread starts with this many beyond the instruction's own


def launch_registers(warps: int) -> int:
    """For each thread of a block with this many warps, the producer's included."""
    threads = LANES * _PARTITIONS * -(-warps // _PARTITIONS)
    return min(_MOST_REGISTERS, REGISTER_FILE // threads // 8 * 8)


def fits_instruction(columns: int, left_in_registers: bool, warps: int) -> bool:
    """Whether ptxas can assemble one wgmma of this width, in a block with this many warps."""
    return columns // 2 + 4 * left_in_registers + _BESIDE_WGMMA <= launch_registers(warps)
