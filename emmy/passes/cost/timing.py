"""How long a workload takes, in clocks. Every number may be an array, which rates many candidates at once.

The constants were fitted on an H100. Other targets share them, unmeasured.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emmy.hardware.copies import FEWEST_TRIMMED_ROWS
from emmy.hardware.registers import REGISTER_FILE
from emmy.hardware.targets import Target
from emmy.ir.layout import LANES
from emmy.ir.schedule import shared_tiles
from emmy.passes.cost.sizes import Sizes
from emmy.passes.cost.workload import Number, Phase, Product, Transfer, Workload

LAUNCH = 2120.0  # until the first tile has its first operands
CLUSTER = 524.0  # more, for a cluster to start
DRAM_SHARE = 0.889  # of the bus's rate
L2_BYTES = 123.0  # a clock, for each SM of the card
SM_BYTES = 144.0  # the most that one SM can draw in a clock
SLOT_BYTES = 37.2  # at which one slot of a ring fills
SHARED_BYTES = 128.0
FILLING = 0.229  # what a byte that is copied into shared memory takes of its time, beside one that is read
LATENCY = 850.0  # of global memory under load
BOX, STEP = 40.2, 21.1  # to issue one TMA box; to go round a ring once
BESIDE_RINGS = 600.0  # the shortest step that has a load into registers, which runs only one step ahead
PACKED_BESIDE_RINGS = 1750.0  # if its elements are narrow: packing them waits for them in their own step
BARRIER = 40.0
THROTTLED = 0.121  # the share of reading shared memory that shows, since it costs power and so clock
L2_POWER = 0.216  # the share of L2's time that shows for the same reason
STALLED = 0.05  # the share of waiting for slots that shows even where a lower clock would hide it
TILE, OUTPUT_BYTES = 919.0, 29.4  # a tile's end, in which the tensor cores rest
BLOCK = 10.0  # to start one, which no other block hides
RAGGED_OUTPUT_BYTES = 5.87  # where rows end inside a sector
APART = 0.0136  # what L2 serves more where neighbours are the blocks of a split, which share no operand
EDGE, ZEROS = 5.16, 2.07  # what a row outside its array costs, in fetched rows: if TMA fills it, or it is trimmed
NARROW = 0.679  # what the unused part of a cache line costs TMA
OFF_LINE = 0.42  # what TMA pays more for rows that do not start on a cache line
ALONE = 40.6  # for each step of a single warpgroup, whose gaps no other fills
SHALLOW = 0.03  # of each step whose products go less than a cache line along K
TWO_SLOTS = 0.03  # of each step, in a ring with no slot to spare
MULTICAST = 474.0  # more latency, as a slot fills only once the whole cluster has left it
COLD = 2.87  # what L2 serves more for the array that makes up all of the bytes
NEAR = 1.79  # blocks that ask for the same lines at once, from which L2 merges their requests
MERGED = 0.411  # and serves each with one fetch, as this power of their number
ASTRAY = 1.26  # more again if clusters do not share it, since they scatter its readers over the card
MEETING, REMOTE_BYTES = 191.0, 15.0  # to meet each other block of a split, and to hand over sums
MMA_SYNC_SHARE = 0.6  # of the rate that wgmma reaches
FMA_FLOPS = 200.0
EXPOSED, EXPOSED_IF_SMALL = 0.13, 0.5  # of reading and issuing, where the warps that multiply do that too
BESIDE_PRODUCTS = 0.5  # the share of other arithmetic that products do not hide
SPILL = 8.0  # issue slots for each register, in each step
OVERLAP = 4.11  # limits combine as this norm: two that are equal cost about a fifth more than either
IN_A_STEP = 17.7  # the same for the units of one SM
ISSUE_SLOTS = 128  # of one SM in a clock
_WARPS_TO_FILL, _LINE_BYTES, _SECTOR_BYTES = 8, 128, 32
_AHEAD_BYTES = 128  # in each thread, of the loads that run ahead
_GPCS = (18, 18, 16, 16, 16, 16, 16, 8)  # the SMs in each that take clusters of more than two blocks, of 132


class Arrangement(NamedTuple):
    split: Number
    cluster: Sequence[Number]  # along each of the grid's own axes
    is_stream_k: Number = False  # then `split` is 1


def arrangement_of(scheduled: Workload) -> Arrangement:
    schedule = scheduled.program.schedule
    is_stream_k = schedule.order.wave is not None
    return Arrangement(1 if is_stream_k else schedule.parts, schedule.cluster[schedule.parts > 1 :], is_stream_k)


@dataclass
class Timing:
    clocks: Number
    limits: dict[str, Number]  # the time that each would take by itself
    roofline: Number  # of the products and the memory that any schedule needs
    blocks: Number
    runs: list[Number]  # how often one SM goes through each phase


def time_of(workload: Workload, sizes: Sizes, arrangement: Arrangement, target: Target) -> Timing:
    """A workload that is not scheduled yet is given the best that its shapes allow."""
    split, cluster, is_stream_k = arrangement
    covered = [
        np.ceil(np.maximum(n, 1) / (step * size)) * size
        for n, step, size in zip(sizes.extents, workload.steps, cluster, strict=True)
    ]
    filled = [
        np.maximum(n, 1) / (count * step) for n, count, step in zip(sizes.extents, covered, workload.steps, strict=True)
    ]
    blocks, together = math.prod(covered) * split, math.prod(cluster) * split
    in_gpcs = np.maximum(np.floor(sum(size // together for size in _GPCS) * target.sms / 132), 1)
    sms = together * np.where(together > 2, in_gpcs, target.sms // together)
    waves, resident = np.ceil(blocks / sms), _resident(workload, target)
    is_tail_shared = is_stream_k & (shared_tiles(blocks, target.sms // 2 * 2) > 0)
    tiles = waves - is_tail_shared / 2  # that the busiest SM works through
    warps = (workload.threads or LANES * _WARPS_TO_FILL) / LANES * np.minimum(resident, waves)
    has_products = any(phase.products for phase in workload.phases)
    # Products leave long runs of independent arithmetic; without them it takes twice the warps to hide latency.
    issue_rate = ISSUE_SLOTS * np.minimum(1, np.sqrt(warps / (_WARPS_TO_FILL * (1 if has_products else 2))))

    busy, waiting, fetched, traffic, flops, exposed = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    parts: dict[str, Number] = defaultdict(float)
    touched: dict[int, Number] = defaultdict(float)
    all_bytes = np.maximum(sum(sizes.array_bytes.values()), 1)
    counts, runs = _counts(workload, sizes, split), []
    for phase, count in zip(workload.phases, counts, strict=True):
        runs.append(tiles * count)
        # Arithmetic that feeds a product in the same step is a chain in each warp, which only other warps can hide.
        rate = np.minimum(issue_rate, ISSUE_SLOTS * warps / _WARPS_TO_FILL) if phase.products else issue_rate
        own = _Phase(workload, phase, target, rate, math.prod(cluster))
        for name, clocks in own.parts.items():
            parts[name] = parts[name] + runs[-1] * clocks
        waiting, flops = waiting + count * own.waiting, flops + count * own.at_peak
        is_an_end = has_products and not phase.products
        busy = busy + count * own.busy * (not is_an_end)
        exposed = exposed + count * own.busy * is_an_end
        for it in phase.transfers:
            inside = math.prod(share for share, moves in zip(filled, it.axes, strict=True) if moves)
            peers = math.prod(
                size for size, moves in zip(cluster, it.axes, strict=True) if not moves and it.is_streamed
            )
            size = count * it.bytes * inside / (split if it.is_write and not phase.loops else 1)
            touched[it.array] = touched[it.array] + blocks * size
            if it.is_write and is_an_end:
                exposed = exposed + size / np.where(it.row_bytes % _SECTOR_BYTES, RAGGED_OUTPUT_BYTES, OUTPUT_BYTES)
            else:
                lines = 1 + NARROW * (_LINE_BYTES / _box_bytes(it) - 1) * it.is_streamed
                lines = lines * (1 + OFF_LINE * it.is_streamed * (sizes.row_bytes.get(it.array, 0) % _LINE_BYTES > 0))
                outside = np.where(it.bytes >= FEWEST_TRIMMED_ROWS * it.row_bytes, ZEROS, EDGE)
                fetched = fetched + lines * (size + outside * count * it.bytes * (1 - inside) * it.is_streamed)
                cold = (COLD + ASTRAY * ((together > 1) & (peers == 1))) * (
                    sizes.array_bytes.get(it.array, 0) / all_bytes
                ) ** 2
                is_same_below = it.is_streamed and len(it.axes) > 1 and not it.axes[-2]  # the next block's tile
                near = _served_by_one_fetch(workload, covered[-2], cluster[-2] * split, target) if is_same_below else 1
                traffic = traffic + lines * (1 + cold) * blocks * size / (peers * near)

    dram_rate = DRAM_SHARE * target.dram_bytes_per_second / target.clock_hz
    dram = sum(np.minimum(size, sizes.array_bytes.get(array, 0)) for array, size in touched.items()) / dram_rate
    l2, port = traffic * (1 + APART * (split > 1)) / (L2_BYTES * target.sms), tiles * fetched / SM_BYTES
    power = L2_POWER * l2 * has_products
    latency = np.ceil(waves / resident) * tiles / waves * (waiting + busy)
    working = np.maximum(tiles * busy + power + STALLED * np.maximum(latency - tiles * busy, 0), latency)
    exposed = waves * (exposed + (TILE if has_products else BLOCK)) + (waves * (split > 1) + is_tail_shared) * _meeting(
        workload, split
    )
    if len(workload.phases) == 1:  # a block loads, works and stores in turn, which the last ones show
        exposed = exposed + (busy + fetched / SM_BYTES) / 2
    clocks = LAUNCH + CLUSTER * ((together > 1) | is_stream_k) + _combined([working, port, l2, dram], OVERLAP) + exposed
    limits = {**parts, "DRAM": dram, "L2": l2, "each SM's path to memory": port}
    limits["latency"] = np.ceil(waves / resident) * waiting
    useful = blocks * math.prod(filled) * flops / target.sms
    return Timing(clocks, limits, np.maximum(useful, dram * DRAM_SHARE), blocks, runs)


def _served_by_one_fetch(workload: Workload, rows: Number, apart: Number, target: Target) -> Number:
    """Neighbouring blocks go down a band's rows of tiles, and their requests for the same lines are merged."""
    band = np.minimum(rows, np.sqrt(target.sms * workload.steps[-1] / workload.steps[-2]))
    return np.where(apart == 1, np.maximum(band / NEAR, 1) ** MERGED, 1)


def _box_bytes(transfer: Transfer) -> Number:
    """The width of its TMA boxes, which is its swizzle's."""
    return np.gcd(np.asarray(transfer.row_bytes, int), _LINE_BYTES)


def _counts(workload: Workload, sizes: Sizes, split: Number) -> list[Number]:
    """How often a block runs each phase for one tile."""
    shared = split if workload.threads is None else 1  # a scheduled loop has its own share's bounds
    counts: dict[tuple[object, ...], Number] = {(): 1}
    for phase, length, stride in zip(workload.phases[1:], sizes.lengths[1:], sizes.strides[1:], strict=True):
        steps = np.ceil(length / stride - 0.01)
        counts[phase.loops] = counts[phase.loops[:-1]] * (np.ceil(steps / shared) if len(phase.loops) == 1 else steps)
    return [counts[phase.loops] for phase in workload.phases]


def _meeting(workload: Workload, split: Number) -> Number:
    size = workload.sums * 4 if workload.threads is None else sum(phase.met_bytes for phase in workload.phases)
    return MEETING * np.maximum(split - 1, 1) + size / REMOTE_BYTES


def _resident(workload: Workload, target: Target) -> Number:
    """Blocks that one SM holds at a time."""
    if any(phase.products for phase in workload.phases):
        return 1
    if workload.threads is None:
        return np.clip(REGISTER_FILE // (4 * workload.largest_tile), 1, 16)
    by_registers = REGISTER_FILE // (workload.threads * workload.registers)
    return max(
        1, min(by_registers, 2048 // workload.threads, target.shared_bytes // (workload.shared_bytes + 1024), 32)
    )


class _Phase:
    """For one run, if the operands of its products are there."""

    def __init__(self, workload: Workload, phase: Phase, target: Target, issue_rate: Number, peers: Number) -> None:
        costs = [_product(it, target, workload.threads is not None) for it in phase.products]
        multiply, read = (sum(column) for column in zip((0, 0), *costs, strict=True))
        self.at_peak = sum(2 * it.m * it.n * it.k / (it.flops_per_clock or FMA_FLOPS) for it in phase.products)
        streams = [it for it in phase.transfers if it.is_streamed]
        shared = read + FILLING * sum(it.bytes for it in streams) / SHARED_BYTES
        spills = SPILL * workload.spilt * (workload.threads or 0)
        arithmetic = (phase.arithmetic + spills) / issue_rate
        issue = STEP + BOX * sum(it.row_bytes / _box_bytes(it) for it in streams) if streams else 0
        self.parts = {
            "tensor cores": multiply,
            "shared memory": shared,
            "arithmetic": arithmetic,
            "issuing copies": issue,
        }
        if not phase.products:
            self.busy = arithmetic + issue
        elif workload.has_producer and target.has("wgmma") and not workload.sums_in_f16:
            self.busy = _combined([multiply, shared, issue, arithmetic], IN_A_STEP) + THROTTLED * read
            self.busy = self.busy + BESIDE_PRODUCTS * arithmetic + ALONE * (workload.threads == 4 * LANES)
            self.busy = self.busy * (1 + SHALLOW * (sum(it.k * it.bits for it in phase.products) < 8 * _LINE_BYTES))
        else:
            is_large = sum(it.m * it.n for it in phase.products) >= 128 * 128
            own = read + issue * (not workload.has_producer)
            self.busy = np.maximum(multiply + np.where(is_large, EXPOSED, EXPOSED_IF_SMALL) * own + arithmetic, issue)

        loads = [it for it in phase.transfers if not it.is_write]
        self.waiting = BARRIER * phase.barriers + LATENCY * any(not it.is_early for it in loads)
        if streams:
            rings = max(
                min(len(phase.products), len(streams) // 2), 1
            )  # products that share nothing free their own slots
            filling = LATENCY + MULTICAST * (peers > 1) + sum(it.bytes for it in streams) / (rings * SLOT_BYTES)
            ahead = np.maximum(stages_of(workload, target) - 1 / rings, 0.5)
            sides = [it.bits for it in loads if it.is_early and it.is_stepping and not it.is_streamed]
            beside = BESIDE_RINGS * bool(sides) if min(sides, default=32) >= 32 else PACKED_BESIDE_RINGS
            late = np.maximum(0, np.maximum(filling / ahead, beside) - self.busy)
            self.waiting = self.waiting + late + TWO_SLOTS * self.busy * (ahead <= 1)
        elif any(it.is_early for it in loads):
            in_flight = _AHEAD_BYTES * (workload.threads or LANES * _WARPS_TO_FILL)
            steps = np.clip(in_flight / (1 + sum(it.bytes for it in loads)), 1, 8)
            self.waiting = self.waiting + np.maximum(0, LATENCY / steps - self.busy)


def stages_of(workload: Workload, target: Target) -> Number:
    if workload.stages is not None:
        return workload.stages
    slot = np.maximum.reduce(
        np.broadcast_arrays(
            1, *(sum(it.bytes for it in phase.transfers if it.is_streamed) for phase in workload.phases)
        )
    )
    return np.minimum(np.floor((target.shared_bytes - 1024) / slot), 8 if workload.has_producer else 4)


def _product(product: Product, target: Target, is_scheduled: bool) -> tuple[Number, Number]:
    """The tensor cores' clocks, and shared memory's."""
    m, n, k = product.m, product.n, product.k
    # Rows that are read: every warpgroup reads all of the right operand, and a square of warps reads each in turn.
    own = 0 if product.left_in_registers else 64
    as_given, swapped = (np.where(a % 64 == 0, a / 64 * (own + b), np.inf) for a, b in ((m, n), (n, m)))
    by_groups = as_given if is_scheduled else np.minimum(as_given, swapped)
    is_by_groups = product.by_warpgroups & np.isfinite(by_groups)
    rows = np.where(is_by_groups, by_groups, 2 * np.sqrt(np.where(m * n >= 128 * 128, 8, 4) * m * n))
    rate = product.flops_per_clock * np.where(is_by_groups | (not target.has("wgmma")), 1, MMA_SYNC_SHARE)
    padded = np.where(is_by_groups, m, np.ceil(m / 16) * 16)
    return 2 * padded * n * k / np.where(rate, rate, FMA_FLOPS), rows * k * product.bits / 8 / SHARED_BYTES


def _combined(limits: Iterable[Number], norm: float) -> Number:
    return sum(np.asarray(limit, float) ** norm for limit in limits) ** (1 / norm)
