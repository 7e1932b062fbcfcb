"""NumPy's arithmetic on bool, int64, float32 and float64, as expressions.

An integer carries bounds on its value. Each op is as narrow as the bounds allow, so index
arithmetic is mostly in 32 bits, and yet wraps only where int64 would.

Likewise a float is float32 until it meets a float64. One that is made of integers and Python's
numbers alone carries what it would have been in float64, and then becomes that.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from meshattn._ir._expression import Expression, constant, expression

_INT64 = -(2**63), 2**63 - 1
_FLOATS = "f32", "f64"


class Scalar(NamedTuple):
    expression: Expression
    # Inclusive. They mean nothing for a float.
    low: int = 0
    high: int = 1
    # Set for a constant.
    number: float | None = None
    # Set for a float32 that is only a rounding of this float64.
    exact: Expression | None = None

    @property
    def is_bool(self) -> bool:
        return self.expression.type == "i1"

    @property
    def is_float(self) -> bool:
        return self.expression.type in _FLOATS

    @property
    def is_double(self) -> bool:
        return self.expression.type == "f64"

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


_Binary: TypeAlias = Callable[[Scalar, Scalar], Scalar]


def _width(*bounds: int) -> str:
    return "i32" if min(bounds) >= -(2**31) and max(bounds) < 2**31 else "i64"


@lru_cache(1024, typed=True)
def _whole_literal(number: int) -> Scalar:
    type = "i1" if isinstance(number, bool) else _width(number)
    return Scalar(constant(number, type), int(number), int(number), number)


def literal(number: float) -> Scalar:
    if isinstance(number, int) and _INT64[0] <= number <= _INT64[1]:
        return _whole_literal(number)
    return Scalar(constant(number, "f32"), number=float(number), exact=constant(number, "f64"))


_ZERO, _ONE = literal(0), literal(1)


def convert(x: Scalar, type: str) -> Expression:
    source = x.expression
    if source.type == type:
        return source
    if type == "i1":
        return _compare("ne", "une", x, _ZERO).expression
    if x.number is not None and not x.is_float:
        return constant(x.number, type)
    if x.is_float and type in _FLOATS:
        if type == "f32":
            return expression("arith.truncf", type, source)
        return x.exact or expression("arith.extf", type, source)
    if x.is_bool:
        widened = expression("arith.extui", "i64" if type == "i64" else "i32", source)
        return convert(Scalar(widened), type)
    if type == "f32" and source.op == "arith.extsi" and source.operands[0].type == "i8":
        # A matrix product reads int8 where it lies only if one op widens it.
        return expression("arith.sitofp", type, *source.operands)
    op = "fptosi" if x.is_float else {"i64": "extsi", "i32": "trunci"}.get(type, "sitofp")
    return expression(f"arith.{op}", type, source)


def _apply(op: str, type: str, *operands: Scalar) -> Scalar:
    return Scalar(expression(op, type, *(convert(each, type) for each in operands)))


def _float_type(*operands: Scalar) -> str:
    return "f64" if any(each.is_double for each in operands) else "f32"


def _real(op: str, *operands: Scalar) -> Scalar:
    return _apply(op, _float_type(*operands), *operands)


def _as_floats(*operands: Scalar) -> list[Scalar]:
    return [Scalar(convert(each, _float_type(*operands))) for each in operands]


def _integer(op: str, a: Scalar, b: Scalar, *reaches: int) -> Scalar:
    """The result lies between the least and the greatest of `reaches`."""
    low, high = min(reaches), max(reaches)
    if low < _INT64[0] or high > _INT64[1]:
        low, high = _INT64
    type = _width(low, high, a.low, a.high, b.low, b.high)
    return Scalar(_apply(op, type, a, b).expression, low, high)


def _corners(function: Callable[[int, int], int], a: Scalar, b: Scalar) -> list[int]:
    return [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]


def _common_type(a: Scalar, b: Scalar) -> str:
    if a.is_float or b.is_float:
        return _float_type(a, b)
    return "i1" if a.is_bool and b.is_bool else _width(a.low, a.high, b.low, b.high)


def _monotonic(function: Callable[[int, int], int], real: str, whole: str, logic: str) -> _Binary:
    def apply(a: Scalar, b: Scalar) -> Scalar:
        type = _common_type(a, b)
        if type in _FLOATS or (type == "i1" and logic):
            return _apply(f"arith.{real if type in _FLOATS else logic}", type, a, b)
        return _integer(f"arith.{whole}", a, b, *_corners(function, a, b))

    return apply


_add = _monotonic(operator.add, "addf", "addi", "ori")
_subtract = _monotonic(operator.sub, "subf", "subi", "")
_multiply = _monotonic(operator.mul, "mulf", "muli", "andi")
minimum = _monotonic(min, "minimumf", "minsi", "andi")
maximum = _monotonic(max, "maximumf", "maxsi", "ori")
_divide = partial(_real, "arith.divf")


def _compare(whole: str, real: str, a: Scalar, b: Scalar) -> Scalar:
    # Against 1e9, say, an integer is compared exactly, and not rounded to a float.
    if not (a.is_float and b.is_float):
        a, b = (
            literal(int(x.number)) if isinstance(x.number, float) and x.number.is_integer() else x
            for x in (a, b)
        )
    type = "i32" if a.is_bool and b.is_bool else _common_type(a, b)
    op = f"arith.cmpf {real}," if type in _FLOATS else f"arith.cmpi {whole},"
    return Scalar(expression(op, "i1", convert(a, type), convert(b, type)))


_less = partial(_compare, "slt", "olt")
_equal = partial(_compare, "eq", "oeq")
_unequal = partial(_compare, "ne", "une")


def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    type = _common_type(a, b)
    operands = convert(condition, "i1"), convert(a, type), convert(b, type)
    chosen = expression("arith.select", type, *operands)
    return Scalar(chosen, min(a.low, b.low), max(a.high, b.high))


def _refuse_floats(*operands: Scalar) -> None:
    if any(each.is_float for each in operands):
        raise TypeError(
            "& | ^ ~ << and >> take no floats; put comparisons in parentheses, as in"
            " (a < b) & (c < d)"
        )


def _bitwise(op: str, a: Scalar, b: Scalar) -> Scalar:
    _refuse_floats(a, b)
    if a.is_bool and b.is_bool:
        return _apply(op, "i1", a, b)
    if op == "arith.andi" and max(a.low, b.low) >= 0:
        return _integer(op, a, b, 0, min(x.high for x in (a, b) if x.low >= 0))
    limit = 1 << max(~a.low, a.high, ~b.low, b.high).bit_length()
    return _integer(op, a, b, -limit if min(a.low, b.low) < 0 else 0, limit - 1)


_and, _or, _xor = (partial(_bitwise, f"arith.{op}") for op in ("andi", "ori", "xori"))


def _shift(left: bool, a: Scalar, count: Scalar) -> Scalar:
    """A count outside [0, 63] shifts every bit out."""
    _refuse_floats(a, count)
    bounded = count
    if count.low < 0 or count.high > 63:
        bounded = where(_less(count, _ZERO), literal(63), minimum(count, literal(63)))
        bounded = Scalar(bounded.expression, 0, 63)
    reaches = _corners(operator.lshift if left else operator.rshift, a, bounded)
    if bounded.high > 31:
        a = a._replace(low=_INT64[0])
    shifted = _integer("arith.shli" if left else "arith.shrsi", a, bounded, *reaches)
    return where(_equal(count, bounded), shifted, _ZERO) if left and bounded != count else shifted


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    """C's: it is exact, and has a's sign."""
    rest, size, far = _absolute(a), _absolute(b), literal(2.0 ** (800 if a.is_double else 100))
    # Each turn takes off 24 bits, of the 277 by which two floats can differ, or 53 of 2,098.
    for _ in range(43 if a.is_double else 13):
        by = size
        for _ in range(2):
            # A multiple of the divisor keeps the quotient finite.
            multiple = _multiply(by, far)
            by = where(_less(multiple, _absolute(rest)), multiple, by)
        times = _real("math.trunc", _divide(rest, by))
        rest = _real("math.fma", _negative(times), by, rest)
    rest = where(_less(rest, _ZERO), _add(rest, size), rest)
    return where(_less(_absolute(a), size), a, where(_less(a, _ZERO), _negative(rest), rest))


def _divide_floats(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """The floor of the exact quotient, which the rounded one may lie above, and the remainder."""
    a, b = _as_floats(a, b)
    rest = _fmod(a, b)
    opposed = _and(_unequal(rest, _ZERO), _xor(_less(rest, _ZERO), _less(b, _ZERO)))
    nearly_whole = _subtract(_divide(_subtract(a, rest), b), opposed)
    whole = _real("math.floor", nearly_whole)
    whole = _add(whole, _less(literal(0.5), _subtract(nearly_whole, whole)))
    quotient = where(_equal(b, _ZERO), _real("math.floor", _divide(a, b)), whole)
    return quotient, where(opposed, _add(rest, b), rest)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if a.is_float or b.is_float:
        return _divide_floats(a, b)[0]
    if b.magnitude == 0:
        return _ZERO
    natural = min(a.low, b.low) >= 0
    if b.low <= 0 <= b.high:
        reaches = [0 if natural else -a.magnitude, a.magnitude]
    else:
        reaches = _corners(operator.floordiv, a, b)
    if b.low == b.high and b.low > 0 and b.low.bit_count() == 1:
        return _shift(False, a, literal(b.low.bit_length() - 1))
    return _integer("arith.divsi" if natural else "arith.floordivsi", a, b, *reaches)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    """It has the divisor's sign."""
    if b.is_float or a.is_float:
        return _divide_floats(a, b)[1]
    if b.low == b.high and b.low >= 0 and b.low.bit_count() <= 1:
        return _and(a, literal(max(b.low - 1, 0)))
    rest = _integer("arith.remsi", a, b, -b.magnitude, b.magnitude)
    if min(a.low, b.low) < 0:
        opposed = _and(_unequal(rest, _ZERO), _less(_xor(rest, b), _ZERO))
        rest = where(opposed, _add(rest, b), rest)
    return Scalar(rest.expression, min(0, b.low + 1), max(0, b.high - 1))


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    """As in Python, an integer to a power that may be negative is a float."""
    whole = not (base.is_float or exponent.is_float) and exponent.low >= 0
    known = exponent.number
    if known is not None and (whole or known in range(-16, 17)):
        result, count = _ONE if whole else literal(1.0), abs(int(known))
        base = base if whole else as_float(base)
        for place, bit in enumerate(f"{count:b}"):
            result = _multiply(result, result) if place else result
            result = _multiply(result, base) if bit == "1" else result
        return _divide(_ONE, result) if known < 0 else result
    if whole:
        result = _ONE
        for place in range(exponent.high.bit_length()):
            result = where(_and(exponent, literal(1 << place)), _multiply(result, base), result)
            base = _multiply(base, base)
        return result
    if known == 0.5:
        return _real("math.sqrt", base)
    return _real("math.exp2", exponent) if base.number == 2 else _real("math.powf", base, exponent)


def _negative(x: Scalar) -> Scalar:
    return _real("arith.negf", x) if x.is_float else _subtract(_ZERO, x)


def _absolute(x: Scalar) -> Scalar:
    if x.is_float:
        return _real("math.absf", x)
    if x.low >= 0:
        return x
    result = maximum(x, _negative(x))
    return result if x.low == _INT64[0] else result._replace(low=0)


def _rounding(op: str) -> Callable[[Scalar], Scalar]:
    return lambda x: _real(op, x) if x.is_float else x


_floor, _ceil = _rounding("math.floor"), _rounding("math.ceil")


def _ignoring_nan(op: str, whole: _Binary) -> _Binary:
    return lambda a, b: _real(op, a, b) if a.is_float or b.is_float else whole(a, b)


def as_float(x: Scalar) -> Scalar:
    return _as_floats(x)[0]


def as_double(x: Scalar) -> Scalar:
    return Scalar(convert(x, "f64"), number=None if x.number is None else float(x.number))


def in_doubles(function: Callable[..., Scalar], *operands: Scalar) -> Scalar:
    """For a function that gives a float. Bools may be conditions, and stay."""
    return function(*(x if x.is_bool else as_double(x) for x in operands))


def as_numpy_does(function: Callable[..., Scalar], *operands: Scalar) -> Scalar:
    """Applies one of NumPy's functions, which takes an integer to float64.

    That is put off until a float64 is met, but not for a captured integer that float32 may round.
    """
    result = function(*operands)
    if not result.is_float and not result.expression.op.startswith("arith.cmpf"):
        return result
    if any(x.is_double or (x.expression.is_data and x.magnitude > 2**24) for x in operands):
        return in_doubles(function, *operands)
    if result.is_float and all(x.exact or not x.is_float for x in operands):
        return result._replace(exact=convert(in_doubles(function, *operands), "f64"))
    return result


def as_bool(x: Scalar) -> Scalar:
    return Scalar(convert(x, "i1"))


def as_integer(x: Scalar, low: int, high: int) -> Scalar:
    """Truncates, and wraps into the range of one of NumPy's integer types."""
    if x.is_float:
        x = Scalar(convert(x, "i64"), *_INT64)
    elif x.is_bool:
        x = Scalar(convert(x, "i32"))
    if low <= x.low and x.high <= high:
        return x
    if (low, high) == (-(2**31), 2**31 - 1):
        return Scalar(convert(x, "i32"), low, high)
    return _add(_and(_subtract(x, literal(low)), literal(high - low)), literal(low))


def cast(x: Scalar, dtype: str) -> Scalar:
    """To the type that NumPy or a framework names so. A narrower float is a float32."""
    if dtype == "bool":
        return as_bool(x)
    if dtype == "float64":
        return as_double(x)
    if "float" in dtype:
        return Scalar(convert(x, "f32"))
    if dtype not in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"):
        raise TypeError(f"a traced value cannot become {dtype}; use float32, int64 or bool")
    return as_integer(x, np.iinfo(dtype).min, np.iinfo(dtype).max)


def truncated_remainder(a: Scalar, b: Scalar) -> Scalar:
    """C's: it has a's sign."""
    if a.is_float or b.is_float:
        return _fmod(*_as_floats(a, b))
    if min(a.low, b.low) >= 0:
        return _remainder(a, b)
    largest = max(b.magnitude - 1, 0)
    return _integer("arith.remsi", a, b, -largest, largest)


def truncated_quotient(a: Scalar, b: Scalar) -> Scalar:
    if a.is_float or b.is_float:
        return _real("math.trunc", _divide(a, b))
    if min(a.low, b.low) >= 0:
        return _floor_divide(a, b)
    return _integer("arith.divsi", a, b, -a.magnitude, a.magnitude)


def closed_power(base: Scalar, exponent: Scalar) -> Scalar:
    """As in PyTorch, an integer to a negative power is an integer: 0, but for 1 and -1."""
    if base.is_float or exponent.is_float or exponent.low >= 0:
        return _power(base, exponent)
    size = _absolute(exponent)._replace(low=0)
    vanishes = _and(_less(exponent, _ZERO), _unequal(_absolute(base), _ONE))
    return where(vanishes, _ZERO, _power(base, size))


def sigmoid(x: Scalar) -> Scalar:
    """Nothing overflows, in it or in its derivative."""
    x, negative = as_float(x), _less(x, _ZERO)
    small = _exp(where(negative, x, _negative(x)))
    return _divide(where(negative, small, literal(1.0)), _add(small, _ONE))


def of_math(op: str) -> Callable[..., Scalar]:
    return partial(_real, f"math.{op}")


_exp, _log = partial(_real, "math.exp"), partial(_real, "math.log")
_INFINITY = literal(math.inf)

UFUNCS: dict[np.ufunc, Callable[..., Scalar]] = {
    np.add: _add,
    np.subtract: _subtract,
    np.multiply: _multiply,
    np.divide: _divide,
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.power: _power,
    np.square: lambda x: _power(x, literal(2)),
    np.negative: _negative,
    np.positive: lambda x: x,
    np.absolute: _absolute,
    np.fabs: partial(_real, "math.absf"),
    np.sign: lambda x: where(_less(_ZERO, x), _ONE, where(_less(x, _ZERO), literal(-1), x)),
    np.minimum: minimum,
    np.maximum: maximum,
    np.fmin: _ignoring_nan("arith.minnumf", minimum),
    np.fmax: _ignoring_nan("arith.maxnumf", maximum),
    np.less: _less,
    np.less_equal: partial(_compare, "sle", "ole"),
    np.greater: partial(_compare, "sgt", "ogt"),
    np.greater_equal: partial(_compare, "sge", "oge"),
    np.equal: _equal,
    np.not_equal: _unequal,
    np.bitwise_and: _and,
    np.bitwise_or: _or,
    np.bitwise_xor: _xor,
    np.invert: lambda x: _xor(x, literal(True if x.is_bool else -1)),
    np.left_shift: partial(_shift, True),
    np.right_shift: partial(_shift, False),
    np.logical_and: lambda a, b: _and(as_bool(a), as_bool(b)),
    np.logical_or: lambda a, b: _or(as_bool(a), as_bool(b)),
    np.logical_xor: lambda a, b: _xor(as_bool(a), as_bool(b)),
    np.logical_not: lambda x: _xor(as_bool(x), literal(True)),
    np.floor: _floor,
    np.ceil: _ceil,
    np.trunc: lambda x: where(_less(x, _ZERO), _ceil(x), _floor(x)),
    np.isnan: lambda x: _unequal(x, x),
    np.isinf: lambda x: _equal(_absolute(x), _INFINITY),
    np.isfinite: lambda x: _less(_absolute(x), _INFINITY),
    np.exp: _exp,
    np.exp2: partial(_real, "math.exp2"),
    np.expm1: lambda x: _real("math.expm1", x) if x.is_double else _subtract(_exp(x), _ONE),
    np.log: _log,
    np.log2: partial(_real, "math.log2"),
    np.log10: lambda x: _multiply(_log(x), literal(1 / math.log(10))),
    np.log1p: lambda x: _real("math.log1p", x) if x.is_double else _log(_add(x, _ONE)),
    np.sqrt: partial(_real, "math.sqrt"),
    np.tanh: partial(_real, "math.tanh"),
    np.sin: partial(_real, "math.sin"),
    np.cos: partial(_real, "math.cos"),
}

_expm1 = of_math("expm1")
# What PyTorch and JAX both call by these names.
SHARED: dict[str, Callable[..., Scalar]] = {
    **{op: of_math(op) for op in ("expm1", "log1p", "erf", "rsqrt")},
    "erfc": lambda x: _subtract(_ONE, _real("math.erf", x)),
    "tan": lambda x: _divide(_real("math.sin", x), _real("math.cos", x)),
    "sinh": lambda x: _multiply(_subtract(_expm1(x), _expm1(_negative(x))), literal(0.5)),
    "cosh": lambda x: _multiply(_add(_exp(x), _exp(_negative(x))), literal(0.5)),
}
