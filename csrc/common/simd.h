// SIMD vector types of the instruction set being compiled, and the operations that have no C++ operator.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef uint64_t U64 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(2 * kLanes)));

template <class Vector>
INLINE Vector load(const void* source) {
    Vector value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class Vector>
INLINE void store(void* destination, Vector value) {
    std::memcpy(destination, &value, sizeof value);
}

INLINE F32 splat(float value) { return value - F32{}; }

INLINE F32 abs(F32 x) { return F32(U32(x) & 0x7fffffff); }

INLINE F32 fma(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE F32 sqrt(F32 x) {
#if defined(__AVX512F__)
    return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#else
    for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
    return x;
#endif
}

// sqrt(a^2 + b^2). Large arguments are scaled by a power of two, so that their squares do not overflow.
INLINE F32 hypot(F32 a, F32 b) {
    I32 is_large = abs(a) + abs(b) > 0x1p60f;
    F32 scale = is_large ? splat(0x1p-70f) : splat(1);
    a *= scale, b *= scale;
    return sqrt(fma(a, a, b * b)) * (is_large ? splat(0x1p70f) : splat(1));
}

}  // namespace ISA
