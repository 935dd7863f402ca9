"""Device functions that the generated kernels call."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def divide_index(index: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """index // divisor for index >= 0, with the multiplier and shift of `compute_magic_divisor`."""
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    dividend = index.to(UNSIGNED)
    quotient = (tl.umulhi(dividend, multiplier.to(UNSIGNED)) + dividend) >> shift.to(UNSIGNED)
    return quotient.to(index.dtype)


@triton.jit
def hypot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Large arguments are scaled by a power of two, so that their squares do not overflow."""
    is_large = tl.abs(a) + tl.abs(b) > 2.0**60
    scale = tl.where(is_large, 2.0**-70, 1.0)
    a, b = a * scale, b * scale
    return tl.sqrt_rn(a * a + b * b) * tl.where(is_large, 2.0**70, 1.0)


@triton.jit
def round_to_integer(x: tl.tensor) -> tl.tensor:
    """Adding 2^23 leaves no fractional bits, so the addition rounds to the nearest even integer."""
    shift = tl.where(x < 0, -(2.0**23), 2.0**23)
    return tl.where(tl.abs(x) < 2.0**23, (x + shift) - shift, x)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The second reduction corrects a quotient above 2^24. One above 2^47 may give 0."""
    for _ in tl.static_range(2):
        a = tl.fma(-round_to_integer(tl.div_rn(a, b)), b, a)
    return tl.where(tl.abs(a) > b, 0.0, tl.where(a < 0, a + b, a))


# The next three functions are in libdevice, which runs neither in Triton's interpreter nor on every GPU.


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Reduces the angle to at most pi/8, from 0 or pi/4, and sums the Taylor series of its arctangent."""
    is_steep = tl.abs(y) > tl.abs(x)
    low, high = tl.where(is_steep, tl.abs(x), tl.abs(y)), tl.where(is_steep, tl.abs(y), tl.abs(x))
    is_diagonal = low > 0.41421356 * high
    numerator = tl.where(is_diagonal, 0.5 * (low - high), low)
    denominator = tl.where(is_diagonal, 0.5 * low + 0.5 * high, high)
    ratio = tl.div_rn(numerator, tl.where(denominator != 0, denominator, 1.0))
    series = tl.full((), 0.0, tl.float32)
    for degree in tl.static_range(17, 1, -2):
        series = (ratio * ratio) * (1.0 / degree - series)
    angle = (ratio - ratio * series) + tl.where(is_diagonal, 0.7853981633974483, 0.0)
    angle = tl.where(is_steep, 1.5707963267948966 - angle, angle)
    angle = tl.where(x.to(tl.int32, bitcast=True) < 0, 3.141592653589793 - angle, angle)
    return tl.where(y.to(tl.int32, bitcast=True) < 0, -angle, angle)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The second term corrects for the rounding of 1 + x."""
    total = 1.0 + x
    return tl.log(total) + tl.where((total > 0) & (total < 2.0**24), (x - (total - 1.0)) / total, 0.0)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Sums the Taylor series where exp(x) - 1 would cancel."""
    series = tl.full((), 0.0, tl.float32)
    for degree in tl.static_range(10, 1, -1):
        series = x * (1.0 / degree) * (1.0 + series)
    return tl.where(tl.abs(x) < 1, x + x * series, tl.exp(x) - 1.0)


@triton.jit
def sum_rows(values: tl.tensor, LOG2_COLUMNS: tl.constexpr) -> tl.tensor:
    """[rows, 1] pairwise sums. tl.sum's order follows the register layout, which varies with alignment."""
    for _ in tl.static_range(LOG2_COLUMNS):
        values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), axis=2)
    return values


@triton.jit
def _philox(seed: tl.tensor, counter: tl.tensor) -> tl.tuple:
    """Philox4x32-10. One 64-bit product gives both halves, where tl.philox multiplies twice."""
    key_low, key_high = seed.to(tl.uint32), (seed.to(tl.int64) >> 32).to(tl.uint32)
    a = counter.to(tl.uint32)
    zero = tl.full(a.shape, 0, tl.uint32)
    b, c, d = zero, zero, zero
    if counter.dtype == tl.int64:
        b = (counter >> 32).to(tl.uint32)
    for _ in range(10):  # LLVM unrolls it. Unrolling it in Triton takes longer to compile.
        low, high = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (high >> 32).to(tl.uint32) ^ b ^ key_low, (low >> 32).to(tl.uint32) ^ d ^ key_high
        b, d = high.to(tl.uint32), low.to(tl.uint32)
        key_low = tl.add(key_low, 0x9E3779B9, sanitize_overflow=False)
        key_high = tl.add(key_high, 0xBB67AE85, sanitize_overflow=False)
    return a, b, c, d


@triton.jit
def _box_muller(radius_bits: tl.tensor, angle_bits: tl.tensor, FAST_MATH: tl.constexpr) -> tl.tuple:
    uniform = tl.fma(radius_bits.to(tl.float32), 2.0**-32, 2.0**-33)
    angle = angle_bits.to(tl.int32, bitcast=True).to(tl.float32) * (3.141592653589793 * 2.0**-31)
    if FAST_MATH:
        log = libdevice.fast_log2f(uniform)
        cosine, sine = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    else:
        log, cosine, sine = tl.log2(uniform), tl.cos(angle), tl.sin(angle)
    # An approximate logarithm of a number near 1 can have the wrong sign.
    radius = tl.sqrt(tl.abs(log) * 1.3862943611198906)
    return radius * cosine, radius * sine


@triton.jit
def _generate_four_normals(seed: tl.tensor, counter: tl.tensor, FAST_MATH: tl.constexpr) -> tl.tuple:
    a, b, c, d = _philox(seed, counter)
    return _box_muller(a, b, FAST_MATH) + _box_muller(c, d, FAST_MATH)


@triton.jit
def generate_normal_vectors(
    seed: tl.tensor, start: tl.tensor, VECTOR_WIDTH: tl.constexpr, FAST_MATH: tl.constexpr
) -> tl.tensor:
    """The 4 or 8 normals from each element index in `start`, a multiple of 4, on new axes of size 2.

    A thread generates as many consecutive values as it loads at once, so none passes through shared memory.
    """
    a, b, c, d = _generate_four_normals(seed, start >> 2, FAST_MATH)
    if VECTOR_WIDTH == 8:
        e, f, g, h = _generate_four_normals(seed, (start >> 2) + 1, FAST_MATH)
        a, b, c, d = tl.join(a, e), tl.join(b, f), tl.join(c, g), tl.join(d, h)
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def generate_normals(seed: tl.tensor, index: tl.tensor, FAST_MATH: tl.constexpr) -> tl.tensor:
    """The normal at each element index, as `fmkernels.backends.philox` defines it: one Philox call each."""
    a, b, c, d = _philox(seed, index >> 2)
    is_first_pair = (index & 2) == 0
    even, odd = _box_muller(tl.where(is_first_pair, a, c), tl.where(is_first_pair, b, d), FAST_MATH)
    return tl.where((index & 1) == 0, even, odd)
