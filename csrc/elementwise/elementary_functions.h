// Vectorized elementary functions, accurate to about two units in the last place. Each reduces its argument
// to a short interval, on which it evaluates a truncated Taylor series. A NaN argument gives NaN.
#pragma once

#include "../common/simd.h"

namespace ISA {

constexpr float kPi = 3.14159265358979f;

// The sum of ln(2)'s two parts. The first has few enough bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;

INLINE F32 copy_sign(F32 magnitude, F32 sign) { return F32(U32(abs(magnitude)) | (U32(sign) & 0x80000000)); }

// Rounds to the nearest integer, and a tie to the even one.
INLINE F32 round(F32 x) {
#if defined(__AVX512F__)
    return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    F32 shift = copy_sign(splat(0x1p23f), x);
    return abs(x) < 0x1p23f ? (x + shift) - shift : x;
#endif
}

INLINE bool is_any_lane_set(I32 condition) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(__m512i(condition));
#elif defined(__AVX2__)
    return _mm256_movemask_ps(F32(condition));
#else
    return U64(condition)[0] | U64(condition)[1];
#endif
}

// The coefficients are in order of increasing degree.
template <class... Coefficients>
INLINE F32 evaluate_polynomial(F32 x, float first, Coefficients... rest) {
    if constexpr (sizeof...(rest) == 0)
        return splat(first);
    else
        return fma(evaluate_polynomial(x, rest...), x, splat(first));
}

// Replaces the lanes of `result` that `condition` selects with compute_lane(index), which is rarely needed.
template <class Function>
INLINE F32 recompute_lanes(F32 result, I32 condition, Function compute_lane) {
    if (__builtin_expect(!is_any_lane_set(condition), 1)) return result;
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = condition[i] ? compute_lane(i) : result[i];
    return load<F32>(lanes);
}

// sin(x + QuarterTurns pi / 2), which is the cosine if QuarterTurns is 1.
template <int QuarterTurns>
INLINE F32 shifted_sin(F32 x) {
    // The low bits of `shifted` hold the integer `turns`. Pi / 2 is subtracted in three parts.
    F32 shifted = fma(x, splat(2 / kPi), splat(0x1.8p23f)), turns = shifted - 0x1.8p23f;
    F32 r = fma(turns, splat(-0x1.92p0f), x);
    r = fma(turns, splat(-7.54979013e-8f), fma(turns, splat(-0x1.fb4p-12f), r));
    F32 r2 = r * r;
    F32 sine = fma(r * r2, evaluate_polynomial(r2, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880), r);
    F32 cosine = evaluate_polynomial(r2, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
    U32 quadrant = U32(shifted) + QuarterTurns;
    F32 result = F32(U32((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2) << 30);
    return recompute_lanes(result, abs(x) > 4096.f,
                           [&](int i) { return QuarterTurns ? std::cos(x[i]) : std::sin(x[i]); });
}

INLINE F32 atan2(F32 y, F32 x) {
    I32 is_steep = abs(y) > abs(x);
    F32 low = is_steep ? abs(x) : abs(y), high = is_steep ? abs(y) : abs(x);
    I32 is_diagonal = low > 0.41421356f * high;  // Above tan(pi / 8), the angle is measured from pi / 4.
    F32 numerator = is_diagonal ? 0.5f * (low - high) : low;
    F32 denominator = is_diagonal ? 0.5f * low + 0.5f * high : high;
    F32 r = denominator != 0.f ? numerator / denominator : numerator, r2 = r * r;
    F32 series =
        evaluate_polynomial(r2, -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11, 1. / 13, -1. / 15, 1. / 17);
    F32 angle = fma(r * r2, series, r) + (is_diagonal ? splat(kPi / 4) : F32{});
    angle = is_steep ? kPi / 2 - angle : angle;
    return copy_sign(I32(x) < 0 ? kPi - angle : angle, y);
}

// a modulo b, for b > 0. It is in [0, b], since a tiny negative remainder plus b rounds to b.
INLINE F32 remainder(F32 a, F32 b) {
    // Without a fused multiply-add, only a product with at most 2 is exact.
    constexpr float kMaxExactQuotient = kLanes > 4 ? 0x1p22f : 2.f;
    F32 quotient = round(a / b);
    F32 r = recompute_lanes(fma(-quotient, b, a), abs(quotient) > kMaxExactQuotient,
                            [&](int i) { return std::fmod(a[i], b[i]); });
    return r < 0.f ? r + b : r;
}

INLINE F32 log1p(F32 x) {
    // 1 + x is mantissa 2^exponent, with a mantissa in [sqrt(1/2), sqrt(2)), whose logarithm is 2 atanh(r).
    F32 sum = 1.f + x;
    I32 exponent = I32(U32(sum) - 0x3f3504f3) >> 23;
    F32 mantissa = F32(U32(sum) - (U32(exponent) << 23)), k = __builtin_convertvector(exponent, F32);
    F32 r = (mantissa - 1.f) / (mantissa + 1.f), r2 = r * r;
    F32 rounding_error = (x - (sum - 1.f)) / sum;
    F32 tail = fma(r * r2, evaluate_polynomial(r2, 2. / 3, 2. / 5, 2. / 7, 2. / 9), rounding_error);
    F32 result = fma(k, splat(kLn2High), fma(k, splat(kLn2Low), tail) + 2.f * r);
    return recompute_lanes(result, ~((sum > 0.f) & (sum < INFINITY)),
                           [&](int i) { return std::log1p(x[i]); });
}

INLINE F32 expm1(F32 x) {
    // x is k ln(2) + r, and the low bits of `shifted` hold k.
    F32 shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f)), k = shifted - 0x1.8p23f;
    F32 r = fma(k, splat(-kLn2Low), fma(k, splat(-kLn2High), x));
    F32 series = evaluate_polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320);
    F32 power = F32((U32(shifted) + 127) << 23);
    return recompute_lanes(fma(power, fma(r * r, series, r), power - 1.f), abs(x) > 87.f,
                           [&](int i) { return std::expm1(x[i]); });
}

}  // namespace ISA
