"""Each kind of finding, on a program that is clean until one thing is changed."""

import numpy as np
import pytest
from sim.thread_programs import Kernel, aligned, numbered

from emmy.ir.types import bool_, i32


def faults(**findings):
    """Runs a test with no fault, and then with each."""
    return pytest.mark.parametrize(("fault", "finding"), [(None, None), *findings.items()], ids=["clean", *findings])


def test_a_finding_names_both_accesses():
    k = Kernel(64)
    k.store(k.at(k.base, k.tid), k.tid)
    k.load(k.at(k.base, k.calc("xor", k.tid, 32)))
    error = k.expect("data race")
    _, here, other = error.message.splitlines()
    assert f"ld.shared by warp 0 (lane 0) of block 0, at {error.location}: k.load(" in here
    assert f"st.shared by warp 1 (lane 0) of block 0, at {__file__}:{error.location.line - 1}: k.store(" in other


@pytest.mark.parametrize("distance", [1, 32])
@faults(no_first="data race", no_second="overwritten while it is being read")
def test_an_exchange_needs_two_barriers(distance, fault, finding):
    k = Kernel(64)
    barrier = k.sync if distance == 32 else lambda: k.do("bar.warp")

    def step(i):
        k.store(k.at(k.base, k.tid), i)
        if fault != "no_first":
            barrier()
        k.load(k.at(k.base, k.calc("xor", k.tid, distance)))
        if fault != "no_second":
            barrier()

    k.loop(2, step)
    k.expect(finding)


def test_a_warp_barrier_does_not_order_other_warps():
    k = Kernel(64)
    k.store(k.at(k.base, k.tid), k.tid)
    k.do("bar.warp")
    k.load(k.at(k.base, k.calc("xor", k.tid, 32)))
    k.expect("data race")


@pytest.mark.parametrize("writer", [0, 31])
def test_every_reader_of_a_word_counts(writer):
    k = Kernel()
    k.store(k.base, 1)
    k.do("bar.warp")
    k.load(k.base)
    k.store(k.base, 2, guard=k.only(writer))
    k.expect("overwritten while it is being read")


@faults(differ="two threads store different values")
def test_threads_that_store_to_one_word_must_agree(fault, finding):
    k = Kernel()
    k.store(k.base, k.tid if fault else 7)
    k.expect(finding)


@faults(half_written="read of uninitialised shared memory")
def test_shared_memory_starts_uninitialised(fault, finding):
    k = Kernel()
    k.store(k.at(k.base, k.tid), 1, size=2 if fault else 4)
    k.load(k.at(k.base, k.tid))
    k.expect(finding)


@pytest.mark.parametrize(
    ("offset", "finding"), [(4080, None), (4096, "out of bounds"), (-16, "out of bounds"), (8, "misaligned")]
)
def test_shared_addresses(offset, finding):
    k = Kernel()
    k.store(k.smem(offset), 0, 0, 0, 0)
    k.expect(finding)


@pytest.mark.parametrize(
    ("offset", "size", "finding"),
    [
        (32, 16, None),
        (52, 4, None),
        (48, 16, r"out of bounds: 16 bytes at arg0\[1, 4\]"),
        (56, 4, r"out of bounds: 4 bytes at arg0\[1, 6\]"),
        (-4, 4, "out of bounds"),
        (64, 4, "out of bounds"),
        (4, 8, "misaligned"),
    ],
)
def test_global_addresses_lie_on_their_own_argument(offset, size, finding):
    k, whole = Kernel(), numbered(4, 8)
    pointer, _ = k.pointer(whole[:2, :6]), k.pointer(whole[2:])
    k.load(pointer, size, offset=offset)
    k.expect(finding)


def test_a_read_only_array_is_not_written():
    k = Kernel()
    k.store(k.pointer(np.broadcast_to(np.int32(0), 4)), 1)
    k.expect("read-only")


@faults(no_barrier="data race")
def test_a_block_loads_what_it_stored_through_another_argument(fault, finding):
    k, array = Kernel(64), numbered(64)
    k.store(k.at(k.pointer(array), k.tid), 0)
    if not fault:
        k.sync()
    k.load(k.at(k.pointer(array[::-1]), k.tid, -4))
    k.expect(finding)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("accesses", "finding"),
    [
        ("ld ld", None),
        ("atom atom", None),
        ("st st", r"two tiles of a grid store to one element: both touch arg0\[0\]"),
        ("st ld", "one tile of a grid uses an element that another changes"),
        ("ld ld+st", "one tile of a grid uses an element that another changes"),
        ("atom ld", "one tile of a grid uses an element that another changes"),
        ("ld atom", "one tile of a grid uses an element that another changes"),
    ],
)
def test_tiles_run_in_any_order(accesses, finding, persistent):
    k = Kernel(blocks=1 if persistent else 2)
    address = k.at(k.pointer(numbered(32)), k.tid)

    def tile(number):
        k.do("tile", number)
        for which, kinds in enumerate(accesses.split()):
            with k.when(k.calc("eq", number, which)):
                if "ld" in kinds:
                    k.load(address)
                if "st" in kinds:
                    k.store(address, 1)
                if "atom" in kinds:
                    k.get("atom", address, 1, combine="add", dtype="i32", native=True)
        k.sync()

    k.loop(2, tile) if persistent else tile(k.special("ctaid.x"))
    k.expect(finding)


@faults(second_store="data race")
def test_one_scatter_may_repeat_a_position(fault, finding):
    k = Kernel()
    address = k.pointer(numbered(4))
    for thread in (0, 1):
        k.store(address, thread, guard=k.only(thread))
    if fault:
        k.store(address, 2, guard=k.only(2))
    k.expect(finding)


@faults(
    no_commit="read before an asynchronous copy has landed.*no wait",
    loose_wait="read before an asynchronous copy has landed.*no wait",
    no_barrier="read before an asynchronous copy has landed.*no barrier",
    early_refill="overwritten while it is being read",
)
def test_a_cp_async_ring(fault, finding):
    k = Kernel(64, target="sm_89")
    source = k.at(k.pointer(numbered(64)), k.tid)

    def slot(step, thread):
        return k.at(k.at(k.base, k.calc("and", k.const(step), 1), 256), thread)

    def fill(step):
        k.do("cp.async", slot(step, k.tid), source, 4, offset=0, bytes=4)
        if fault != "no_commit":
            k.do("cp.async.commit")

    def step(i):
        k.do("cp.async.wait", pending=int(fault == "loose_wait"))
        if fault == "early_refill":
            fill(k.calc("add", i, 1))
        if fault != "no_barrier":
            k.sync()
        if fault != "early_refill":
            fill(k.calc("add", i, 1))
        k.load(slot(i, k.calc("xor", k.tid, 32)))

    fill(0)
    k.loop(3, step)
    k.expect(finding)


@pytest.mark.parametrize("cluster", [1, 2])
@faults(
    no_full_wait="read before an asynchronous copy has landed|uninitialised",
    stuck_parity="read before an asynchronous copy has landed|phase overrun",
    no_empty_wait="phase overrun",
    no_release="deadlock(.|\n)*lacks",
    early_release="overwritten while it is being read",
    no_warp_barrier="overwritten while it is being read",
    no_proxy_fence="missing proxy fence",
    too_few_bytes="wrong byte count",
    too_many_bytes="wrong byte count",
    low_count="phase overrun",
)
def test_a_tma_ring(cluster, fault, finding):
    k, source = Kernel(96, blocks=cluster, cluster=cluster), numbered(6, 32)
    full, empty = k.mbarriers(1, 2 * cluster - (fault == "low_count"))
    tensor_map, rank = k.tensor_map(source, [32, 1]), k.special("cluster_ctarank")
    size = 128 * cluster + {"too_few_bytes": -16, "too_many_bytes": 16}.get(fault, 0)

    def produce(i):
        if fault != "no_empty_wait":
            k.do("mbarrier.wait", empty, k.calc("xor", k.calc("and", i, 1), 1))
        k.do("mbarrier.arrive.expect_tx", full, bytes=size)
        k.tma_load(k.at(k.base, rank, 128), tensor_map, full, 0, k.at(rank, i, 2), mask=3 * (cluster - 1))

    def producer():
        with k.when(k.elect()):
            k.loop(3, produce)
            k.do("mbarrier.wait", empty, 0)
        return [k.const(0)]

    def release():
        if fault != "no_proxy_fence":
            k.do("fence.proxy.async")
        if fault != "no_warp_barrier":
            k.do("bar.warp")
        if fault != "no_release":
            k.do("mbarrier.arrive.remote", empty, k.lane, guard=k.calc("lt", k.lane, cluster))

    def consume(i, total):
        if fault != "no_full_wait":
            k.do("mbarrier.wait", full, 0 if fault == "stuck_parity" else k.calc("and", i, 1))
        if fault == "early_release":
            release()
        value = k.load(k.at(k.base, k.lane), offset=128 * (cluster - 1))
        if fault != "early_release":
            release()
        return [k.calc("add", total, value)]

    is_producer = k.calc("eq", k.get("shfl", k.warp, 0, mode="idx"), 2)
    out = k.output(*k.branch(is_producer, producer, lambda: k.loop(3, consume, 0)))
    k.expect(finding)
    assert finding or np.array_equal(out[:32, 0], source[cluster - 1 :: 2].sum(axis=0))


@faults(
    no_fence="missing proxy fence",
    no_barrier="data race",
    no_commit="overwritten while it is being read",
    loose_wait="overwritten while it is being read",
    other_lane_waits="overwritten while it is being read",
    no_last_wait="early exit",
    loaded_back="nothing waits for a TMA store",
    ragged_rows="8 bytes past the end of each row",
)
def test_a_tma_store(fault, finding):
    k, target = Kernel(), numbered(2, 32)
    tensor_map, one = k.tensor_map(target[:, : 30 if fault == "ragged_rows" else 32], [32, 1]), k.elect()

    def step(i):
        k.do(
            "tma.wait_read", pending=int(fault == "loose_wait"), guard=k.only(0) if fault == "other_lane_waits" else one
        )
        k.do("bar.warp")
        k.store(k.at(k.base, k.tid), i)
        if fault != "no_fence":
            k.do("fence.proxy.async")
        if fault != "no_barrier":
            k.do("bar.warp")
        k.do("tma.store", k.base, tensor_map, 0, i, guard=one)
        if fault != "no_commit":
            k.do("tma.commit", guard=one)

    k.loop(2, step)
    if fault != "no_last_wait":
        k.do("tma.wait_read", pending=0, guard=one)
    if fault == "loaded_back":
        k.load(k.pointer(target))
    k.expect(finding)
    assert finding or target.tolist() == [[0] * 32, [1] * 32]


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({}, None),
        ({"array": aligned(np.zeros((8, 32), np.int32), 4)}, "address must be a multiple of 16"),
        ({"array": numbered(8, 33)}, "stride must be a multiple of 16"),
        ({"array": numbered(8, 32)[::-1]}, "stride must be a multiple of 16"),
        ({"array": numbered(8, 64)[:, ::2]}, "must be contiguous"),
        ({"box": [4, 257]}, "1 to 256"),
        ({"box": [6, 8]}, "row of the box must be a multiple of 16"),
        ({"swizzle": 64}, "as wide as the swizzle"),
        ({"extents": [32, 9], "start": (0, 1)}, "out of bounds"),
        ({"extents": [32, 0]}, "out of bounds"),
        ({"extents": [32, 0], "start": (0, 1)}, None),
        ({"start": (2, 0)}, "misaligned"),
        ({"offset": 64}, "misaligned"),
        ({"offset": 3200}, "out of bounds"),
        ({"offset": 3072}, "mbarrier overwritten"),
        ({"wait": False}, "early exit"),
    ],
)
def test_the_rules_of_tma(change, finding):
    k, get = Kernel(), change.get
    (full,), one = k.mbarriers(1), k.elect()
    tensor_map = k.tensor_map(get("array", numbered(8, 32)), get("box", [32, 8]), get("swizzle", 128), get("extents"))
    k.do("mbarrier.arrive.expect_tx", full, bytes=1024, guard=one)
    k.tma_load(k.smem(get("offset", 0)), tensor_map, full, *get("start", (0, 0)), guard=one)
    if get("wait", True):
        k.do("mbarrier.wait", full, 0)
    k.expect(finding)


@faults(
    no_init="before its init is visible",
    no_fence="before its init is visible.*fence.mbarrier_init",
    no_first_sync="before its init is visible",
    every_thread_inits="initialised twice",
    no_wait="early exit",
    sync_for_wait="early exit",
    no_such_block="no block of rank 2",
)
def test_the_life_of_a_remote_mbarrier(fault, finding):
    k = Kernel(blocks=2, cluster=2)
    if fault != "no_init":
        k.do("mbarrier.init", k.base, count=1, guard=None if fault == "every_thread_inits" else k.only(0))
    if fault != "no_fence":
        k.do("fence.mbarrier_init")
    if fault != "no_first_sync":
        k.do("cluster.sync")
    peer = 2 if fault == "no_such_block" else k.calc("xor", k.special("cluster_ctarank"), 1)
    k.do("mbarrier.arrive.remote", k.base, peer, guard=k.only(3))
    if fault == "sync_for_wait":
        k.do("cluster.sync")
    elif fault != "no_wait":
        k.do("mbarrier.wait", k.base, 0)
    k.expect(finding)


def test_the_relaxed_cluster_barrier_orders_no_data():
    k = Kernel(blocks=2, cluster=2)
    k.store(k.at(k.base, k.tid), 1)
    k.do("cluster.sync")
    k.load(k.base)
    k.expect("data race")


@faults(
    no_wait="data race|uninitialised", no_sync="mbarrier", too_few_bytes="data race|mbarrier", no_such_block="rank 2"
)
def test_a_remote_store_is_read_after_its_mbarrier(fault, finding):
    k = Kernel(blocks=2, cluster=2)
    rank, address = k.special("cluster_ctarank"), k.at(k.at(k.base, 4), k.tid)
    k.do("mbarrier.init", k.base, count=1, guard=k.only(0))
    if fault != "no_sync":
        k.do("fence.mbarrier_init")
        k.do("cluster.sync")
    peer = 2 if fault == "no_such_block" else k.calc("xor", rank, 1)
    k.do("mbarrier.arrive.expect_tx", k.base, bytes=64 if fault == "too_few_bytes" else 128, guard=k.only(0))
    k.do("st.async", address, k.base, peer, rank, offset=0, bytes=4)
    if fault != "no_wait":
        k.do("mbarrier.wait", k.base, 0)
    out = k.output(k.load(address))
    k.expect(finding)
    assert finding or out.tolist() == [[1]] * 32 + [[0]] * 32


@faults(no_zeros="uninitialised", no_first="data race|uninitialised", no_second="data race|while it is being read")
def test_sums_in_shared_memory_lie_between_two_barriers(fault, finding):
    k = Kernel(64)
    if fault != "no_zeros":
        k.store(k.base, 0, guard=k.only(0))
    if fault != "no_first":
        k.sync()
    k.do("red.shared", k.base, k.tid, offset=0, bytes=4, dtype="i32")
    if fault != "no_second":
        k.sync()
    out = k.output(k.load(k.base))
    k.expect(finding)
    assert finding or (out == sum(range(64))).all()


@faults(
    plain_arrive="read before an asynchronous copy has landed",
    no_wait="read before an asynchronous copy has landed|data race|uninitialised",
    no_fence="missing proxy fence",
)
def test_copies_that_arrive_at_an_mbarrier(fault, finding):
    """A TMA store reads them, through the proxy that `wgmma` uses."""
    k, source, target = Kernel(64), numbered(1, 32), aligned(np.zeros((1, 32), np.int32))
    (full,), pointer, tensor_map = k.mbarriers(32), k.pointer(source), k.tensor_map(target, [32, 1])

    def produce():
        k.do("cp.async", k.at(k.base, k.lane), k.at(pointer, k.lane), 4, offset=0, bytes=4)
        k.do("mbarrier.arrive" if fault == "plain_arrive" else "cp.async.arrive", full)

    def consume():
        if fault != "no_wait":
            k.do("mbarrier.wait", full, 0)
        if fault != "no_fence":
            k.do("fence.proxy.async")
        with k.when(k.elect()):
            k.do("tma.store", k.base, tensor_map, 0, 0)
            k.do("tma.commit")
            k.do("tma.wait_read", pending=0)

    k.branch(k.calc("eq", k.warp, 0), produce, consume)
    k.expect(finding)
    assert finding or np.array_equal(target, source)


@pytest.mark.parametrize(("offset", "finding"), [(0, None), (8, "misaligned"), (16, "out of bounds")])
def test_a_vector_of_atomics_is_aligned_and_inside_its_array(offset, finding):
    k, totals = Kernel(), aligned(np.zeros(7, np.float32))
    words = [int(np.float32(n).view(np.int32)) for n in (1, 2, 3, 4)]
    k.do("red", k.pointer(totals), *words, offset=offset, bytes=16, combine="add", dtype="f32")
    k.expect(finding)
    assert finding or totals.tolist() == [32, 64, 96, 128, 0, 0, 0]


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_phase_cannot_end_before_the_last_was_seen(waiter):
    k = Kernel(64)
    (barrier,) = k.mbarriers(1)
    k.do("mbarrier.arrive", barrier, guard=k.only(0))

    def race_ahead():
        k.do("mbarrier.wait", barrier, 0)
        k.do("mbarrier.arrive", barrier, guard=k.elect())

    def wait():
        k.do("mbarrier.wait", barrier, 0)

    k.branch(k.calc("eq", k.warp, 0), *((wait, race_ahead) if waiter == 0 else (race_ahead, wait)))
    k.expect("phase overrun")


@pytest.mark.parametrize(
    ("warps", "count", "finding"),
    [(2, 64, None), (1, 64, "deadlock(.|\n)*32 of 64"), (3, 64, "wrong barrier count"), (2, 48, "wrong barrier count")],
)
def test_barrier_counts(warps, count, finding):
    k = Kernel(96)
    with k.when(k.calc("lt", k.warp, warps)):
        k.do("bar.sync", id=1, threads=count)
    k.expect(finding)


@faults(one_id="wrong barrier count")
def test_two_teams_need_two_barriers(fault, finding):
    k = Kernel(128)
    teams = [lambda n=n: k.do("bar.sync", id=1 if fault else n, threads=64) for n in (1, 2)]
    k.branch(k.calc("lt", k.warp, 2), *teams)
    k.expect(finding)


@pytest.mark.parametrize(
    ("kind", "operands", "results", "attrs"),
    [
        ("shfl", [0, 0], [i32], {"mode": "idx"}),
        ("elect", [], [bool_], {}),
        ("bar.warp", [], [], {}),
        ("bar.sync", [], [], {"id": 0, "threads": 32}),
        ("ldmatrix", [0], [i32], {"offset": 0, "trans": False}),
        ("stmatrix", [0, 0], [], {"offset": 0, "trans": False}),
        ("mma", [0] * 8, [i32] * 2, {"dtype": "f16", "k": 16}),
    ],
)
def test_collectives_need_the_whole_warp(kind, operands, results, attrs):
    k = Kernel()
    with k.when(k.calc("lt", k.tid, 31)):
        k.do(kind, *operands, results=results, **attrs)
    k.expect(f"divergence: all 32 lanes of a warp must run {kind}")


@pytest.mark.parametrize(
    ("low", "high", "finding"),
    [(40, 232, None), (40, 240, "register overdraft"), (176, 232, "illegal"), (40, 228, "illegal")],
)
def test_setmaxnreg(low, high, finding):
    k = Kernel(384, registers=168)
    k.branch(
        k.calc("lt", k.warp, 8),
        lambda: k.do("setmaxnreg", change="inc", count=high),
        lambda: k.do("setmaxnreg", change="dec", count=low),
    )
    k.expect(finding)


@faults(no_barrier="before griddepcontrol.wait", no_wait="before griddepcontrol.wait")
def test_a_dependent_launch_waits_for_the_previous_grid(fault, finding):
    k = Kernel(64, dependent=True)
    k.do("griddepcontrol.launch_dependents")
    if fault != "no_wait":
        k.do("griddepcontrol.wait", guard=k.only(0))
    if fault != "no_barrier":
        k.sync()
    k.load(k.pointer(numbered(1)))
    k.expect(finding)


def test_the_target_limits_a_program():
    k = Kernel(target="sm_89")
    k.elect()
    k.expect("elect needs tma")
    Kernel(shared=120_000, target="sm_120").expect("at most 101376 shared bytes")


def test_a_loop_must_advance():
    k = Kernel()
    k.loop(4, lambda i: None, step=0)
    k.expect("endless loop")
