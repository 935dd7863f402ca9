"""The PTX instructions that our kernels compile to. Any other, or an unknown modifier, fails the test."""

import numpy as np

from tests.helpers.ptx.bits import BITS, decode, encode, get_bit_width, get_low_bits
from tests.helpers.ptx.source import split_vector


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    "div": divide,
    "rem": np.fmod,
    "rcp": np.reciprocal,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
}
INTEGER_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def compute_arithmetic(threads, name, modifiers, destination, *sources):
    if "cc" in modifiers:
        return multiply_with_carry(threads, name, modifiers, destination, *sources)
    *options, ptx_type = modifiers
    assert set(options) <= {"rn", "lo", "hi", "wide", "approx", "full", "ftz", "f32"}, options
    bits = [threads[source] for source in sources]
    if "f32" in options:  # Mixed precision: all but the last operand have 16 bits.
        bits[:-1], ptx_type = [encode(decode(narrow, ptx_type), "f32") for narrow in bits[:-1]], "f32"
    if "hi" in options:
        a, b = (decode(factor, ptx_type).astype(object) for factor in bits)
        threads[destination] = ((a * b >> get_bit_width(ptx_type)) % 2 ** get_bit_width(ptx_type)).astype(
            BITS
        )
        return
    if "wide" in options:
        bits[:2] = [decode(factor, ptx_type).astype(BITS) for factor in bits[:2]]
        ptx_type = ptx_type[0] + str(2 * get_bit_width(ptx_type))
    ptx_type, is_packed, _ = ptx_type.partition("x2")
    threads[destination] = sum(
        encode(ARITHMETIC[name](*(decode(x >> BITS(shift), ptx_type) for x in bits)), ptx_type) << BITS(shift)
        for shift in ([0, get_bit_width(ptx_type)] if is_packed else [0])
    )


def multiply_with_carry(threads, name, modifiers, destination, *sources):
    """`mad.lo.cc` sets the carry flag, and `madc.hi` adds it."""
    assert (name, *modifiers) in [("mad", "lo", "cc", "u32"), ("madc", "hi", "u32")]
    a, b, addend = (get_low_bits(threads[source], 32) for source in sources)
    total = addend + (get_low_bits(a * b, 32) if name == "mad" else (a * b >> BITS(32)) + threads["%carry"])
    threads[destination], threads["%carry"] = get_low_bits(total, 32), total >> BITS(32)


def load_or_store(threads, name, modifiers, *operands):
    space, ptx_type = modifiers[0], modifiers[-1]
    registers, address = operands if name == "ld" else operands[::-1]
    registers, size = split_vector(registers), get_bit_width(ptx_type) // 8
    if space != "param":
        memory, offsets = threads.resolve_addresses(space, threads[address], size * len(registers))
    for i, register in enumerate(registers):
        if name == "st":
            threads.write(memory, offsets + i * size, size, threads[register])
        else:
            bits = threads[address] if space == "param" else threads.read(memory, offsets + i * size, size)
            threads[register] = (
                decode(bits, ptx_type).astype(BITS) if ptx_type[0] == "s" else get_low_bits(bits, 8 * size)
            )


def load_or_store_matrices(threads, name, modifiers, *operands):
    """Eight lanes give the rows of each 8x8 matrix, and every lane holds two of its 16-bit elements."""
    assert "m8n8" in modifiers and threads.active.all()
    registers, address = operands if name == "ldmatrix" else operands[::-1]
    addresses, lane = threads[address], threads.lane
    for i, register in enumerate(split_vector(registers)):
        loaded = threads.broadcast(0)
        for half in (0, 1):
            row, column = (lane // 4, lane % 4 * 2 + half)[:: -1 if "trans" in modifiers else 1]
            memory, offsets = threads.resolve_addresses(
                "shared", addresses[threads.index - lane + 8 * i + row], 16
            )
            if name == "stmatrix":
                threads.write(memory, offsets + 2 * column, 2, threads[register] >> BITS(16 * half))
            else:
                loaded |= threads.read(memory, offsets + 2 * column, 2) << BITS(16 * half)
                threads[register] = loaded


def move(threads, name, modifiers, destination, source):
    """Also packs and unpacks."""
    sources, targets = split_vector(source), split_vector(destination)
    element_width = get_bit_width(modifiers[0]) // len(sources)
    bits = sum(
        get_low_bits(threads[x], element_width) << BITS(i * element_width) for i, x in enumerate(sources)
    )
    element_width = get_bit_width(modifiers[0]) // len(targets)
    for i, target in enumerate(targets):
        threads[target] = get_low_bits(bits >> BITS(i * element_width), element_width)


def convert(threads, name, modifiers, destination, *sources):
    *options, result, ptx_type = modifiers
    assert set(options) <= {"rn", "ftz", *INTEGER_ROUNDINGS}, options
    values = [decode(threads[x], ptx_type) for x in reversed(sources)]
    for rounding in INTEGER_ROUNDINGS.keys() & options:
        values = [INTEGER_ROUNDINGS[rounding](values[0])]
        if result[0] != "f":  # The conversion saturates, and NaN gives 0.
            limits = np.iinfo(f"{result[0].replace('s', 'i')}{get_bit_width(result) // 8}")
            values = [
                np.nan_to_num(values[0].astype(np.longdouble))
                .clip(limits.min, limits.max)
                .astype(limits.dtype)
            ]
    halves = [encode(value, result.removesuffix("x2")) for value in values]
    threads[destination] = sum(half << BITS(16 * i) for i, half in enumerate(halves))


def compare(threads, name, modifiers, destination, a, b):
    """A packed comparison has two destinations, `low|high`."""
    comparison, *options, ptx_type = modifiers
    assert set(options) <= {"ftz"}, options
    for i, predicate in enumerate(destination.split("|")):
        values = [decode(threads[x] >> BITS(16 * i), ptx_type.removesuffix("x2")) for x in (a, b)]
        threads[predicate] = evaluate_comparison(comparison, *values).astype(BITS)


def evaluate_comparison(comparison, a, b):
    unordered = (a != a) | (b != b)
    if comparison in ("nan", "num"):
        return unordered == (comparison == "nan")
    return np.where(unordered, comparison.endswith("u"), COMPARISONS[comparison[:2]](a, b))


def select(threads, name, modifiers, destination, a, b, condition):
    threads[destination] = np.where(threads[condition] != 0, threads[a], threads[b])


def shuffle(threads, name, modifiers, destination, source, lane, clamp, member_mask):
    mode, lane = modifiers[1], get_low_bits(threads[lane], 5).astype(int)
    assert int(clamp, 0) == (0 if mode == "up" else 31)
    source_lane = {
        "bfly": threads.lane ^ lane,
        "idx": lane,
        "up": np.where(threads.lane >= lane, threads.lane - lane, threads.lane),
    }[mode]
    threads[destination] = threads[source][threads.index - threads.lane + source_lane]


def reduce_warp(threads, name, modifiers, destination, source, member_mask):
    _, operation, ptx_type = modifiers
    values = decode(threads[source], ptx_type).reshape(-1, 32)
    results = ARITHMETIC[operation].reduce(values, 1, dtype=values.dtype)
    threads[destination] = encode(results.repeat(32), ptx_type)


def fail_assertion(threads, name, modifiers, *operands):
    assert not threads.active.any(), "a device-side assertion failed"


def shift(threads, name, modifiers, destination, source, count):
    (ptx_type,) = modifiers
    values = decode(threads[source], ptx_type)
    count = np.minimum(get_low_bits(threads[count], 32), get_bit_width(ptx_type)).astype(values.dtype)
    threads[destination] = encode(values << count if name == "shl" else values >> count, ptx_type)


def shift_funnel(threads, name, modifiers, destination, low, high, count):
    direction, mode, _ = modifiers
    count = (
        get_low_bits(threads[count], 5)
        if mode == "wrap"
        else np.minimum(get_low_bits(threads[count], 32), 32)
    )
    bits = threads[high] << BITS(32) | get_low_bits(threads[low], 32)
    threads[destination] = bits << count >> BITS(32) if direction == "l" else get_low_bits(bits >> count, 32)


def extract_field(threads, name, modifiers, destination, source, start, length):
    (ptx_type,), start, length = modifiers, int(start), int(length)
    high_bit_count = get_bit_width(ptx_type) - start - length
    threads[destination] = encode(
        decode(threads[source], ptx_type) << high_bit_count >> (high_bit_count + start), ptx_type
    )


def permute_bytes(threads, name, modifiers, destination, a, b, selectors):
    assert modifiers == ["b32"]
    concatenated, result = threads[b] << BITS(32) | get_low_bits(threads[a], 32), threads.broadcast(0)
    for i in range(4):
        selector = get_low_bits(threads[selectors] >> BITS(4 * i), 4)
        byte = get_low_bits(concatenated >> get_low_bits(selector, 3) * BITS(8), 8)
        result |= np.where(selector > 7, (byte >> BITS(7)) * BITS(255), byte) << BITS(8 * i)
    threads[destination] = result


INSTRUCTIONS = {
    **dict.fromkeys(ARITHMETIC, compute_arithmetic),
    **dict.fromkeys(["ld", "st"], load_or_store),
    **dict.fromkeys(["ldmatrix", "stmatrix"], load_or_store_matrices),
    **dict.fromkeys(["shl", "shr"], shift),
    "shf": shift_funnel,
    "madc": multiply_with_carry,
    "mov": move,
    "cvt": convert,
    "setp": compare,
    "selp": select,
    "shfl": shuffle,
    "redux": reduce_warp,
    "assertfail": fail_assertion,
    "bfe": extract_field,
    "prmt": permute_bytes,
    "bar": lambda *_: None,
}
