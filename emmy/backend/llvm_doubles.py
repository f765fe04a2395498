"""Correctly rounded f32 division and square root that call nothing, for kernels that use setmaxnreg.

ptxas makes a call for the hard cases of div.rn and sqrt.rn, and around a call it allows a thread only the registers
that it had at entry. In f64 there are no hard cases, and the cards that have setmaxnreg are fast at it. Each recipe
starts from 20 bits, doubles them twice, and rounds to f32 once more, which 53 bits make harmless.
"""

from emmy.backend.llvm_scalars import PURE_CALL, ScalarWriter


class _Doubles:
    def __init__(self, writer: ScalarWriter) -> None:
        self.writer = writer

    def widen(self, x: str) -> str:
        return self.writer.define(f"fpext float {x} to double")

    def guess(self, function: str, x: str) -> str:
        return self.writer.define(
            f'call double asm "{function}.approx.ftz.f64 $0, $1;", "=d,d"(double {x}) {PURE_CALL}'
        )

    def mul(self, x: str, y: str) -> str:
        return self.writer.define(f"fmul double {x}, {y}")

    def fma(self, x: str, y: str, z: str) -> str:
        return self.writer.call("double", "llvm.fma.f64", f"double {x}", f"double {y}", f"double {z}")

    def rest(self, x: str, y: str, z: str) -> str:
        """z - x·y."""
        return self.fma(self.writer.define(f"fneg double {x}"), y, z)

    def narrow(self, refined: str, special: str) -> str:
        """Refining turns a zero or an infinity into NaN, or loses a zero's sign."""
        is_ordinary = self.writer.define(f"fcmp one double {refined}, 0.0")
        chosen = self.writer.define(f"select i1 {is_ordinary}, double {refined}, double {special}")
        return self.writer.define(f"fptrunc double {chosen} to float")


def divide(writer: ScalarWriter, x: str, y: str) -> str:
    d = _Doubles(writer)
    x, y = d.widen(x), d.widen(y)
    guess = d.guess("rcp", y)
    inverse = d.fma(d.rest(y, guess, "1.0"), guess, guess)
    quotient = d.mul(x, inverse)
    return d.narrow(d.fma(d.rest(y, quotient, x), inverse, quotient), d.mul(x, guess))


def square_root(writer: ScalarWriter, x: str) -> str:
    d = _Doubles(writer)
    x = d.widen(x)
    guess = d.guess("rsqrt", x)
    inverse = d.fma(d.rest(d.mul(x, guess), guess, "1.0"), d.mul(guess, "0.5"), guess)
    root = d.mul(x, inverse)
    return d.narrow(d.fma(d.rest(root, root, x), d.mul(inverse, "0.5"), root), d.guess("rcp", guess))
