"""The element-wise operations, in LLVM IR."""

from emmy.ir.core import Op
from emmy.ir.ops import FUNCTIONS
from emmy.ir.types import DType, bf16, bool_, f16, f32

PURE_CALL = "nounwind willreturn memory(none)"
_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}  # with no flags: never contracted
_FLOAT_INTRINSICS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt", "fma": "fma", "min": "minimum", "max": "maximum"}
_APPROXIMATIONS = {"exp2": "ex2.approx.ftz.f32", "rcp": "rcp.approx.ftz.f32", "rsqrt": "rsqrt.approx.f32"}
_FLOAT_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def llvm_type(dtype: DType) -> str:
    return "float" if dtype is f32 else "i1" if dtype is bool_ else f"i{dtype.bits}"


class ScalarWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.count = 0

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def define(self, instruction: str) -> str:
        name = f"%{self.fresh('v')}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, returned: str, function: str, *typed_arguments: str) -> str:
        types = ", ".join(argument.split()[0] for argument in typed_arguments)
        self.declarations[f"declare {returned} @{function}({types})"] = None
        return self.define(f"call {returned} @{function}({', '.join(typed_arguments)})")

    def unary_asm(self, returned: str, opcode: str, x: str) -> str:
        constraints = "=f,f" if returned == "float" else "=h,f"
        return self.define(f'call {returned} asm "{opcode} $0, $1;", "{constraints}"(float {x}) {PURE_CALL}')

    def elementwise(self, op: Op, names: list[str]) -> str:
        source, dtype = op.operands[0].dtype, op.result.dtype
        type = llvm_type(dtype)
        if op.kind == "select":
            return self.define(f"select i1 {names[0]}, {type} {names[1]}, {type} {names[2]}")
        if op.kind == "bitcast":
            return self.define(f"bitcast {llvm_type(source)} {names[0]} to {type}")
        if op.kind == "cast":
            return self.cast(names[0], source, dtype)
        if not source.is_float:
            return self.integer(op.kind, source, *names)
        # f32 has enough bits that rounding its result again gives the correctly rounded 16-bit one.
        result = self.floating(op.kind, [self.cast(name, source, f32) for name in names])
        return result if FUNCTIONS[op.kind].is_comparison else self.cast(result, f32, dtype)

    def floating(self, kind: str, names: list[str]) -> str:
        if kind in _FLOAT_OPCODES:
            return self.define(f"{_FLOAT_OPCODES[kind]} float {', '.join(names)}")
        if kind in _FLOAT_PREDICATES:
            return self.define(f"fcmp {_FLOAT_PREDICATES[kind]} float {', '.join(names)}")
        if kind in _APPROXIMATIONS:
            return self.unary_asm("float", _APPROXIMATIONS[kind], names[0])
        if kind == "round":
            return self.unary_asm("float", "cvt.rni.f32.f32", names[0])
        if kind in ("fmin", "fmax"):  # LLVM's minnum may fold a signalling NaN otherwise than the card does
            arguments = ", ".join(f"float {name}" for name in names)
            return self.define(f'call float asm "{kind[1:]}.f32 $0, $1, $2;", "=f,f,f"({arguments}) {PURE_CALL}')
        if kind == "neg":
            return self.define(f"fneg float {names[0]}")
        return self.call("float", f"llvm.{_FLOAT_INTRINSICS[kind]}.f32", *(f"float {name}" for name in names))

    def integer(self, kind: str, dtype: DType, x: str, y: str = "") -> str:
        type, sign = llvm_type(dtype), "s" if dtype.kind == "int" else "u"
        if kind in ("add", "sub", "mul", "and", "or", "xor", "udiv", "urem"):
            return self.define(f"{kind} {type} {x}, {y}")
        if FUNCTIONS[kind].is_comparison:
            return self.define(f"icmp {kind if kind in ('eq', 'ne') else sign + kind} {type} {x}, {y}")
        if kind in ("min", "max"):
            return self.call(type, f"llvm.{sign}{kind}.{type}", f"{type} {x}", f"{type} {y}")
        if kind == "abs":
            return self.call(type, f"llvm.abs.{type}", f"{type} {x}", "i1 false") if sign == "s" else x
        if kind == "neg":
            return self.define(f"sub {type} 0, {x}")
        if kind == "not":
            return self.define(f"xor {type} {x}, -1")
        return self.shift(kind, dtype, x, y) if kind in ("shl", "shr") else self.floored(kind, dtype, x, y)

    def shift(self, kind: str, dtype: DType, x: str, count: str) -> str:
        """In LLVM a count outside the type's width is poison."""
        type = llvm_type(dtype)
        if kind == "shr" and dtype.kind == "int":
            limited = self.call(type, f"llvm.umin.{type}", f"{type} {count}", f"{type} {dtype.bits - 1}")
            return self.define(f"ashr {type} {x}, {limited}")
        if dtype.bits == 64 and count.startswith("%"):
            # LLVM would drop the test below for PTX's own clamping, which sees only the count's low 32 bits.
            short = self.define(f"trunc i64 {self.call(type, 'llvm.umin.i64', f'i64 {count}', 'i64 64')} to i32")
            opcode = "shl.b64" if kind == "shl" else "shr.u64"
            return self.define(f'call i64 asm "{opcode} $0, $1, $2;", "=l,l,r"(i64 {x}, i32 {short}) {PURE_CALL}')
        shifted = self.define(f"{'shl' if kind == 'shl' else 'lshr'} {type} {x}, {count}")
        inside = self.define(f"icmp ult {type} {count}, {dtype.bits}")
        return self.define(f"select i1 {inside}, {type} {shifted}, {type} 0")

    def floored(self, kind: str, dtype: DType, x: str, y: str) -> str:
        """On magnitudes, since LLVM leaves both x / 0 and the lowest integer / -1 undefined."""
        type = llvm_type(dtype)

        def select(condition: str, then: str, otherwise: str) -> str:
            return self.define(f"select i1 {condition}, {type} {then}, {type} {otherwise}")

        def apply(kind: str, x: str, y: str = "") -> str:
            return self.integer(kind, dtype, x, y)

        by_zero = apply("eq", y, "0")
        quotient = apply("udiv", apply("abs", x), select(by_zero, "1", apply("abs", y)))
        if dtype.kind == "int":
            opposite = apply("lt", apply("xor", x, y), "0")
            exact = apply("eq", apply("mul", quotient, apply("abs", y)), apply("abs", x))
            quotient = select(opposite, select(exact, apply("neg", quotient), apply("not", quotient)), quotient)
        return select(by_zero, "0", quotient if kind == "floordiv" else apply("sub", x, apply("mul", quotient, y)))

    def cast(self, x: str, source: DType, dtype: DType) -> str:
        old, new = llvm_type(source), llvm_type(dtype)
        if source is dtype:
            return x
        if source is f16:
            return self.cast(self.define(f"fpext half {self.define(f'bitcast i16 {x} to half')} to float"), f32, dtype)
        if source is bf16:
            high = self.define(f"shl i32 {self.define(f'zext i16 {x} to i32')}, 16")
            return self.cast(self.define(f"bitcast i32 {high} to float"), f32, dtype)
        if dtype in (f16, bf16):
            return self.unary_asm("i16", f"cvt.rn.{dtype.name}.f32", self.cast(x, source, f32))
        if dtype is bool_:
            return self.define(f"fcmp une float {x}, 0.0" if source is f32 else f"icmp ne {old} {x}, 0")
        if source is f32:
            return self.call(new, f"llvm.fpto{'s' if dtype.kind == 'int' else 'u'}i.sat.{new}.f32", f"float {x}")
        if dtype is f32:
            return self.define(f"{'s' if source.kind == 'int' else 'u'}itofp {old} {x} to float")
        if old == new:
            return x
        opcode = "trunc" if dtype.bytes < source.bytes else "sext" if source.kind == "int" else "zext"
        return self.define(f"{opcode} {old} {x} to {new}")
