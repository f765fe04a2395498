"""Correctly rounded f32 division and square root that call nothing, for kernels that use setmaxnreg.

ptxas makes a call for the hard cases of div.rn and sqrt.rn, and around a call it allows a thread only the registers
that it had at entry. In f64 there are no hard cases, and the cards that have setmaxnreg are fast at it. Each recipe
refines a guess of 20 bits to the f64 result. Rounding that to f32 is harmless, as it has over twice the bits.
"""

from emmy.backend.llvm_scalars import PURE_CALL, ScalarWriter

_JUST_BELOW_ONE = "0x3FEFFFFFFF800000"  # 1 - 2**-30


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

    def unless_nan(self, refined: str, special: str) -> str:
        """Refining turns a zero or an infinity into NaN."""
        is_number = self.writer.define(f"fcmp ord double {refined}, 0.0")
        return self.writer.define(f"select i1 {is_number}, double {refined}, double {special}")

    def narrow(self, x: str) -> str:
        return self.writer.define(f"fptrunc double {x} to float")


def divide(writer: ScalarWriter, x: str, y: str) -> str:
    """x·(high + low). Nearly all of it depends on y alone, and is shared by a row that has one divisor."""
    d = _Doubles(writer)
    x, y = d.widen(x), d.widen(y)
    guess = d.guess("rcp", y)
    inverse = d.fma(d.rest(y, guess, "1.0"), guess, guess)
    high = d.mul(inverse, _JUST_BELOW_ONE)  # so that `low` has the same sign, and zeros and infinities in x survive
    low = d.mul(d.rest(y, high, "1.0"), inverse)
    return d.narrow(d.fma(x, d.unless_nan(high, guess), d.mul(x, d.unless_nan(low, guess))))


def square_root(writer: ScalarWriter, x: str) -> str:
    d = _Doubles(writer)
    x = d.widen(x)
    guess = d.guess("rsqrt", x)
    inverse = d.fma(d.rest(d.mul(x, guess), guess, "1.0"), d.mul(guess, "0.5"), guess)
    root = d.mul(x, inverse)
    return d.narrow(d.unless_nan(d.fma(d.rest(root, root, x), d.mul(inverse, "0.5"), root), d.guess("rcp", guess)))
