"""Barriers, fences, mbarriers, and programmatic dependent launch."""

from emmy.ir.core import Operand, Operands
from emmy.ir.ops.thread.instruction import Instruction
from emmy.ir.types import bool_, i32


class WarpBarrier(Instruction):
    kind, ptx = "bar.warp", "bar.warp.sync -1;"


class NamedBarrier(Instruction):
    id: int
    threads: int


class BarrierSync(NamedBarrier):
    kind, ptx = "bar.sync", "bar.sync {id}, {threads};"


class BarrierAll(NamedBarrier):
    """Whether the vote is true in every thread."""

    kind, result_count, ptx = "bar.all", 1, "bar.red.and.pred {r[0]}, {id}, {threads}, {x[0]};"
    vote = Operand(bool_)


class ClusterSync(Instruction):
    """Relaxed: it publishes only what fence.mbarrier_init has released. To release would drain all global stores."""

    kind, ptx, needs = "cluster.sync", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "clusters"


class ProxyFence(Instruction):
    kind, ptx, needs = "fence.proxy.async", "fence.proxy.async.shared::cta;", "tma"


class MbarrierInitFence(Instruction):
    kind, ptx, needs = "fence.mbarrier_init", "fence.mbarrier_init.release.cluster;", "tma"


class WaitForPreviousGrid(Instruction):
    kind, ptx, needs = "griddepcontrol.wait", "griddepcontrol.wait;", "dependent_launch"


class LaunchDependents(Instruction):
    kind, ptx, needs = "griddepcontrol.launch_dependents", "griddepcontrol.launch_dependents;", "dependent_launch"


class MbarrierOp(Instruction):
    needs = "tma"
    barrier = Operand(i32)


class MbarrierInit(MbarrierOp):
    kind, ptx = "mbarrier.init", "mbarrier.init.shared::cta.b64 [{x[0]}], {count};"
    count: int


class MbarrierArrive(MbarrierOp):
    kind, ptx = "mbarrier.arrive", "mbarrier.arrive.shared::cta.b64 _, [{x[0]}];"


class CpAsyncArrive(MbarrierOp):
    """The thread arrives once all its copies so far have landed."""

    kind, ptx, needs = "cp.async.arrive", "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{x[0]}];", "warp_roles"


class MbarrierExpect(MbarrierOp):
    kind = "mbarrier.arrive.expect_tx"
    spared = Operands(i32)  # at most one: how many of the bytes will not come
    bytes: int

    def spell(self, r: list[str], x: list[str]) -> str:
        name = f"{self.kind}.shared::cta.b64 _, [{x[0]}]"
        if len(x) == 1:
            return f"{name}, {self.bytes};"
        return f"{{ .reg .b32 count; sub.s32 count, {self.bytes}, {x[1]}; <guard>{name}, count; }}"


class MbarrierArriveRemote(MbarrierOp):
    kind, needs = "mbarrier.arrive.remote", "clusters"
    ptx = (
        "{{ .reg .b32 far; mapa.shared::cluster.u32 far, {x[0]}, {x[1]}; "
        "<guard>mbarrier.arrive.shared::cluster.b64 _, [far]; }}"
    )
    rank = Operand(i32)  # of a block in the cluster


class MbarrierWait(MbarrierOp):
    """try_wait may time out, so it loops."""

    kind = "mbarrier.wait"
    ptx = (
        "{{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [{x[0]}], {x[1]}; @!done bra WAIT; }}"
    )
    parity = Operand(i32)
