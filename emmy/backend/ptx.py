"""LLVM IR -> PTX, through llvmlite."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from emmy.backend.line_info import only_numbers
from emmy.backend.llvm_text import to_llvm
from emmy.errors import Location
from emmy.hardware.targets import Target
from emmy.ir.launch import Launch
from emmy.ir.ops.thread import Instruction, ScaledMma
from emmy.ir.program import Program

_LOWEST_VERSIONS = {"sm_80": 70, "sm_86": 71, "sm_89": 78, "sm_90": 80, "sm_90a": 80, "sm_120": 87}
_SMALL_PARAMETER_BYTES, _LARGE_PARAMETERS = 4096, 81  # the limit before this version
_LOCK = threading.Lock()  # a target machine serves one thread at a time


def to_ptx(program: Program, launch: Launch, target: Target, locations: Sequence[Location] = ()) -> str:
    """With `locations`, the PTX has their numbers, for `line_info.with_locations` to fill in."""
    import llvmlite.binding as llvm

    version = _LOWEST_VERSIONS[target.arch]  # the lower, the older the drivers that can load it
    version = max([version, *(op.ptx_version for op in program.ops(Instruction))])
    if launch.parameter_bytes > _SMALL_PARAMETER_BYTES:
        version = max(version, _LARGE_PARAMETERS)
    text = to_llvm(program, launch, locations)
    with _LOCK:
        machine = _target_machine(target.arch + "f" * bool(program.ops(ScaledMma)), version)
        module = llvm.parse_assembly(text)
        module.data_layout = str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return only_numbers(machine.emit_assembly(module))


@functools.cache
def _target_machine(arch: str, version: int) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    nvptx = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return nvptx.create_target_machine(cpu=arch, features=f"+ptx{version}", opt=2)
