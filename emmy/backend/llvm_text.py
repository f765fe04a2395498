"""Thread IR -> LLVM IR, in one mechanical walk. f16 and bf16 travel as i16."""

import struct
from collections.abc import Sequence

from emmy.backend.llvm_doubles import divide, square_root
from emmy.backend.llvm_scalars import PURE_CALL, ScalarWriter, llvm_type
from emmy.errors import Location
from emmy.ir.core import Effect, Op, Region, Value
from emmy.ir.launch import Launch
from emmy.ir.ops import Const, For, If, While
from emmy.ir.ops.thread import Builtin, Instruction, Printf, SharedBase, Special, Wgmma, Zeros
from emmy.ir.program import Program
from emmy.ir.scalar import to_bits
from emmy.ir.types import DType, bool_, f32, i8, i32, u8

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f"}
_SPECIALS = {"cluster_ctarank": "cluster.ctarank"}
_METADATA = """
!0 = !{!"branch_weights", i32 1, i32 2000}
!1 = !{!"branch_weights", i32 2000, i32 1}
!2 = !{!"llvm.loop.unroll.disable"}
!3 = !{i32 2, !"Debug Info Version", i32 3}
!4 = !DIFile(filename: "kernel", directory: "")
!5 = distinct !DICompileUnit(language: DW_LANG_C, file: !4, isOptimized: true, emissionKind: DebugDirectivesOnly)
!6 = !DISubroutineType(types: !{})
!7 = distinct !DISubprogram(name: "kernel", file: !4, type: !6, scopeLine: 1, spFlags: DISPFlagDefinition, unit: !5)
!llvm.module.flags = !{!3}
!llvm.dbg.cu = !{!5}
"""
_FIRST_LINE_NODE = 8


def to_llvm(program: Program, launch: Launch, locations: Sequence[Location] = ()) -> str:
    """An instruction's line is the number of its location in `locations`, counted from 1."""
    return _Writer(launch.registers is None, locations).module(program, launch)


class _Writer(ScalarWriter):
    def __init__(self, may_call: bool, locations: Sequence[Location]) -> None:
        super().__init__()
        self.may_call = may_call
        self.names: dict[Value, str] = {}
        self.block = "entry"
        self.line_nodes = {location: _FIRST_LINE_NODE + number for number, location in enumerate(locations)}
        self.loop_nodes: list[int] = []
        self.hoisted: list[str] = []

    def module(self, program: Program, launch: Launch) -> str:
        parameters = []
        for number, (value, parameter) in enumerate(zip(program.parameters, launch.parameters, strict=True)):
            name = f"%p{number}"
            if parameter.kind == "tensor_map":
                # Without grid_constant, LLVM silently copies the map to local memory, where TMA cannot read it.
                parameters.append(f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" {name}')
                name = self.define(f"ptrtoint ptr {name} to i64")
            elif value.dtype is bool_:
                parameters.append(f"i8 {name}")
                name = self.define(f"icmp ne i8 {name}, 0")
            else:
                parameters.append(f"{llvm_type(value.dtype)} {name}")
            self.names[value] = name
        self.region(program.body)
        if zeros := max((op.bytes for op in program.ops(Zeros)), default=0):
            array = f"[{zeros} x i8] zeroinitializer"
            self.declarations[f"@zeros = internal addrspace(1) constant {array}, align 128"] = None
        attributes = f'"nvvm.maxntid"="{launch.threads}"'
        # Left to itself, ptxas spills a little to fit one more block, which a loop with no bound pays in every step.
        if launch.registers or program.schedule.has_products or program.ops(While):
            attributes += ' "nvvm.minctasm"="1"'  # use all the registers that one block can have
        if launch.cluster > 1:
            attributes += f' "nvvm.cluster_dim"="{launch.cluster}"'
        nodes = [f"!{n} = !DILocation(line: {n - _FIRST_LINE_NODE + 1}, scope: !7)" for n in self.line_nodes.values()]
        nodes += [f"!{n} = distinct !{{!{n}, !2}}" for n in self.loop_nodes]
        attributes += " !dbg !7" * bool(self.line_nodes)
        return "\n".join(
            [
                'target triple = "nvptx64-nvidia-cuda"',
                "@shared = external addrspace(3) global [0 x i8], align 1024",
                *self.declarations,
                f"define ptx_kernel void @{launch.entry}({', '.join(parameters)}) convergent nounwind {attributes} {{",
                "entry:",
                *self.hoisted,
                *self.lines,
                "ret void\n}",
                _METADATA,
                *nodes,
            ]
        )

    def floating(self, kind: str, names: list[str]) -> str:
        if self.may_call or kind not in ("div", "sqrt"):
            return super().floating(kind, names)
        return divide(self, *names) if kind == "div" else square_root(self, *names)

    def typed(self, value: Value) -> str:
        return f"{llvm_type(value.dtype)} {self.names[value]}"

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def region(self, region: Region) -> None:
        for op in region.ops:
            first = len(self.lines)
            if isinstance(op, Instruction):
                names = self.builtin(op) if isinstance(op, Builtin) else self.instruction(op)
            elif isinstance(op, Const):
                names = [_constant(op.result)]
            elif isinstance(op, For | While):
                names = self.loop(op)
            elif isinstance(op, If):
                names = self.branch(op)
            else:
                names = [self.elementwise(op, [self.names[value] for value in op.operands])]
            self.names.update(zip(op.results, names, strict=True))
            if op.location in self.line_nodes:
                self.locate(first, f", !dbg !{self.line_nodes[op.location]}")

    def locate(self, first: int, suffix: str) -> None:
        """Labels take no location, and the operations inside a region have their own already."""
        lines = self.lines[first:]
        self.lines[first:] = [line if line.endswith(":") or "!dbg" in line else line + suffix for line in lines]

    def branch(self, op: If) -> list[str]:
        *blocks, join = (self.fresh("b") for _ in range(3))
        weights = f", !prof !{op.rare}" if op.rare is not None else ""
        self.lines.append(f"br {self.typed(op.condition)}, label %{blocks[0]}, label %{blocks[1]}{weights}")
        ends = []
        for block, region in zip(blocks, op.regions, strict=True):
            self.start(block)
            self.region(region)
            self.lines.append(f"br label %{join}")
            ends.append(self.block)
        self.start(join)
        return [self.define(self.phi(pair, ends)) for pair in zip(*(r.results for r in op.regions), strict=True)]

    def phi(self, values: Sequence[Value], blocks: Sequence[str]) -> str:
        edges = ", ".join(f"[{self.names[value]}, %{block}]" for value, block in zip(values, blocks, strict=True))
        return f"phi {llvm_type(values[0].dtype)} {edges}"

    def loop(self, op: For | While) -> list[str]:
        body, initial, (index, *carried) = op.body, op.initial, op.body.arguments
        start, step = (op.start, op.step) if isinstance(op, For) else (Value(index.type), Value(index.type))
        if isinstance(op, While):
            self.names.update({start: "0", step: "1"})

        def goes_on(index: Value, state: list[Value]) -> str:
            if isinstance(op, While):
                return self.names[state[0]]
            return self.define(f"icmp slt {self.typed(index)}, {self.names[op.stop]}")

        before, (inside, after) = self.block, (self.fresh("b") for _ in range(2))
        enters = goes_on(start, initial)
        self.lines.append(f"br i1 {enters}, label %{inside}, label %{after}")
        self.start(inside)
        head = len(self.lines)
        self.names.update((argument, f"%{self.fresh('v')}") for argument in body.arguments)
        self.region(body)
        following = Value(index.type)
        self.names[following] = self.define(f"add {self.typed(index)}, {self.names[step]}")
        again = goes_on(following, body.results)
        rolled = ""
        if any(it.kind == "fma" or (isinstance(it, Instruction) and it.is_heavy) for it in body.walk()):
            self.loop_nodes.append(_FIRST_LINE_NODE + len(self.line_nodes) + len(self.loop_nodes))
            rolled = f", !llvm.loop !{self.loop_nodes[-1]}"
        self.lines.append(f"br i1 {again}, label %{inside}, label %{after}{rolled}")
        pairs = [(start, following), *zip(initial, body.results, strict=True)]
        phis = [self.phi(pair, (before, self.block)) for pair in pairs]
        self.lines[head:head] = [
            f"{self.names[value]} = {phi}" for value, phi in zip([index, *carried], phis, strict=True)
        ]
        self.start(after)
        return [self.define(phi) for phi in phis[1:]]

    def instruction(self, op: Instruction) -> list[str]:
        count, operands, tied = len(op.results), op.operands, []
        guard = operands[-1:] if op.guarded else []
        if guard:
            operands, tied = operands[: -1 - count], operands[-1 - count : -1]
        elif op.in_place:
            tied, operands = operands[:count], operands[count:]
        if isinstance(op, Wgmma) and not op.scale_d:  # the old accumulator is not read, so nothing need be put into it
            tied = []
        outputs = [f"${number}" for number in range(count)]
        inputs = [f"${count + len(tied) + number}" for number in range(len(operands) + 1)]
        text = op.spell(outputs, [*(outputs if op.in_place else ()), *inputs[:-1]])
        text = _with_guard(text, inputs[-1] if guard else None)
        return self.assembly(text, op.effect, op.results, tied, [*operands, *guard])

    def assembly(
        self, text: str, effect: Effect, results: list[Value], tied: list[Value], rest: list[Value]
    ) -> list[str]:
        """Each of `tied` starts out in the register of the result with its number."""
        types = [llvm_type(_held_as(value)) for value in results]
        constraints = [
            *(f"={_CONSTRAINTS[type]}" for type in types),
            *map(str, range(len(tied))),
            *(_CONSTRAINTS[llvm_type(_held_as(value))] for value in rest),
            *["~{memory}"] * (effect is Effect.SIDE),
        ]
        arguments = ", ".join(
            f"{llvm_type(_held_as(value))} {self.cast(self.names[value], value.dtype, _held_as(value))}"
            for value in (*tied, *rest)
        )
        returned = "void" if not types else types[0] if len(types) == 1 else f"{{{', '.join(types)}}}"
        kind, traits = ("", PURE_CALL) if effect is Effect.PURE else ("sideeffect ", "convergent")
        call = f'call {returned} asm {kind}"{text}", "{",".join(constraints)}"({arguments}) {traits}'
        if not results:
            self.lines.append(call)
            return []
        names = [self.define(call)]
        if len(results) > 1:
            names = [self.define(f"extractvalue {returned} {names[0]}, {number}") for number in range(len(results))]
        return [self.cast(name, _held_as(value), value.dtype) for name, value in zip(names, results, strict=True)]

    def builtin(self, op: Op) -> list[str]:
        if isinstance(op, Special):
            return [self.call("i32", f"llvm.nvvm.read.ptx.sreg.{_SPECIALS.get(op.name, op.name)}")]
        if isinstance(op, SharedBase):
            return [self.define("ptrtoint ptr addrspace(3) @shared to i32")]
        if isinstance(op, Zeros):
            return [self.define("ptrtoint ptr addrspace(1) @zeros to i64")]
        if isinstance(op, Printf):
            self.printf(op)
        return []

    def printf(self, op: Printf) -> None:
        text, name = op.format.encode() + b"\0", f"@{self.fresh('format')}"
        escaped = "".join(f"\\{byte:02X}" for byte in text)
        self.declarations[f'{name} = private constant [{len(text)} x i8] c"{escaped}"'] = None
        buffer = f"%{self.fresh('v')}"
        self.hoisted.append(f"{buffer} = alloca [{max(1, len(op.operands))} x i64], align 8")
        for number, value in enumerate(op.operands):
            field = (
                f"double {self.define(f'fpext {self.typed(value)} to double')}"
                if value.dtype is f32
                else self.typed(value)
            )
            self.lines.append(f"store {field}, ptr {self.define(f'getelementptr i64, ptr {buffer}, i32 {number}')}")
        self.call("i32", "vprintf", f"ptr {name}", f"ptr {buffer}")


def _held_as(value: Value) -> DType:
    """PTX has no 8-bit registers."""
    return i32 if value.dtype in (i8, u8) else value.dtype


def _with_guard(text: str, guard: str | None) -> str:
    """A spelling of several instructions says where its guard goes."""
    if "<guard>" in text or "<skip>" in text:
        return text.replace("<guard>", f"@{guard} " if guard else "").replace(
            "<skip>", f"@!{guard} bra SKIP;" if guard else ""
        )
    return f"@{guard} {text}" if guard else text


def _constant(value: Value) -> str:
    if value.dtype is f32:
        return "0x" + struct.pack(">d", value.constant).hex().upper()
    if value.dtype is bool_:
        return str(value.constant).lower()
    return str(int(to_bits(value.dtype, value.constant).view(f"i{value.dtype.bytes}")))
