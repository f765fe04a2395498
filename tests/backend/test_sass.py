"""Counts what the hybrid main loop issues, in the machine code that ptxas makes for the RTX cards."""

import re

import numpy as np
import pytest
from assembler import assemble
from runtime_kernels import make_matmul

import emmy


def main_loop(sass):
    """The lines of the shortest loop that has f16 sums."""
    lines = [re.sub(r"/\*\w+\*/", "", line).strip() for line in sass.splitlines()]
    lines = [line for line in lines if re.match(r"\.L_x|[@A-Z]", line)]
    jumps = [(end, target[1]) for end, line in enumerate(lines) if (target := re.search(r"BRA.*\((\.L_x_\d+)\)", line))]
    loops = [lines[lines.index(f"{label}:") : end + 1] for end, label in jumps]
    return min((loop for loop in loops if any("HMMA.16816.F16" in line for line in loop)), key=len)


def without_edge_copies(loop):
    """A step inside the array jumps over the copies that may be cut short."""
    edge = [number for number, line in enumerate(loop) if ".ZFILL" in line]
    if not edge:
        return loop
    labels = {line[:-1]: number for number, line in enumerate(loop) if line.endswith(":")}
    for number in reversed(range(edge[0])):
        target = re.search(r"BRA.*\((\.L_x_\d+)\)", loop[number])
        if target and labels.get(target[1], 0) > edge[-1]:
            return loop[: number + 1] + loop[labels[target[1]] :]
    return loop


@pytest.mark.parametrize(
    ("target", "most", "copy", "copies"), [("sm_120", 3.0, "UTMALDG", 2), ("sm_89", 4.2, "LDGSTS", 12)]
)
@pytest.mark.parametrize("result", [np.float16, np.float32])
def test_instructions_for_each_hmma(target, most, copy, copies, result):
    a, b, c = (np.empty((4096, 4096), dtype) for dtype in (np.float16, np.float16, result))
    with emmy.options(device="cpu", target=target, accumulate="hybrid"):
        assembled = assemble(make_matmul().compile(a, b.T, c, BM=256).ptx)
    assert assembled.faults() == {}
    issued = [line for line in without_edge_copies(main_loop(assembled.sass())) if not re.match(r"\.L_x|NOP", line)]
    assert sum("HMMA" in line for line in issued) == 128
    assert sum(copy in line for line in issued) == copies
    print(f"{target}: {len(issued) / 128:.2f} instructions for each HMMA")
    assert len(issued) / 128 <= most
