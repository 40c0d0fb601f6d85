# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Quantized weights in their stored layout, as it lies: 32-bit words, of 16 neighbouring outputs in a row."""

import triton
import triton.language as tl

TILE = tl.constexpr(16)  # outputs whose words are interleaved
# The bits of the float 2**23. Kernels get it as an argument: in a register, it joins the mask in one instruction.
UNIT = 150 << 23


@triton.jit
def _level(words, unit, BIT: tl.constexpr, BITS: tl.constexpr):
    """The signed value of the code at one bit of each word, exactly.

    Converting an integer runs at an eighth of the speed of arithmetic. So the code stays where it is in the mantissa,
    under the exponent that makes its lowest bit worth 1, and a subtraction removes the leading one and the offset.
    """
    AT: tl.constexpr = BIT % 16
    pattern = (words >> (BIT - AT)) & (((1 << BITS) - 1) << AT) | (unit - (AT << 23))
    return pattern.to(tl.float32, bitcast=True) - ((1 << (23 - AT)) + (1 << (BITS - 1)))


@triton.jit
def _times_four(sums, words, unit, inputs, BIT: tl.constexpr, BITS: tl.constexpr):
    """Add the products of four inputs, [words, 4, 2, 2], with the codes that start at `BIT` of each byte."""
    even, odd = tl.split(inputs)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    sums += _level(words, unit, BIT, BITS) * first[:, :, None]
    sums += _level(words, unit, BIT + 8, BITS) * second[:, :, None]
    sums += _level(words, unit, BIT + 16, BITS) * third[:, :, None]
    return sums + _level(words, unit, BIT + 24, BITS) * fourth[:, :, None]


@triton.jit
def times_words(
    codes, scales, tile, word, groups, values, unit, BITS: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr
):
    """The products of one tile's words with their inputs, [words, 4, inputs]. They are [words, 4, 4]: four outputs to
    a thread."""
    IN_A_GROUP: tl.constexpr = GROUP * BITS // 32
    lane = 4 * tl.arange(0, 4)[None, :, None] + tl.arange(0, 4)[None, None, :]
    stored = word < groups * IN_A_GROUP
    codes = codes.to(tl.pointer_type(tl.int32)) + (tile * groups * IN_A_GROUP + word) * TILE + lane
    words = tl.load(codes, stored, 0, eviction_policy="evict_first")
    scale = tl.load(scales + (tile * groups + word // IN_A_GROUP) * TILE + lane, stored, 0.0)
    sums = tl.zeros([WORDS, 4, 4], tl.float32)
    if BITS == 8:
        sums = _times_four(sums, words, unit, tl.reshape(values, [WORDS, 4, 2, 2]), 0, BITS)
    else:
        low, high = tl.split(tl.permute(tl.reshape(values, [WORDS, 4, 2, 2, 2]), [0, 1, 3, 4, 2]))
        sums = _times_four(_times_four(sums, words, unit, low, 0, BITS), words, unit, high, 4, BITS)
    return sums * scale.to(tl.float32)
