// Vector shuffles with compile-time patterns.
#pragma once

#include "../common/simd.h"

namespace ISA {

// Lane i of the result is lane Pattern::get_source_lane(i) of the concatenation of a and b.
template <class Pattern, int... Lane>
INLINE F32 shuffle(F32 a, F32 b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pattern::get_source_lane(Lane)...);
#else
    return __builtin_shuffle(a, b, I32{Pattern::get_source_lane(Lane)...});
#endif
}

template <class Pattern>
INLINE F32 shuffle(F32 a, F32 b) {
    return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Interleaves the low (Half = 0) or high (Half = 1) halves of a and b.
template <int Half>
struct Interleave {
    static constexpr int get_source_lane(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

// The even lanes of a, then the odd lanes of b.
struct Deinterleave {
    static constexpr int get_source_lane(int i) { return 2 * i + (i >= kLanes / 2); }
};

// The same selection in each group of four lanes: indices 0 to 3 select from a, and 4 to 7 from b.
template <int... Indices>
struct QuadPattern {
    static constexpr int kIndices[] = {Indices...};
    static constexpr int get_source_lane(int i) {
        return i / 4 * 4 + kIndices[i % 4] % 4 + kIndices[i % 4] / 4 * kLanes;
    }
};

INLINE void transpose(F32 (&rows)[kLanes]) {
#pragma GCC unroll 4
    for (int width = 1; width < kLanes; width *= 2) {
        F32 interleaved[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes / 2; ++i) {
            interleaved[2 * i] = shuffle<Interleave<0>>(rows[i], rows[i + kLanes / 2]);
            interleaved[2 * i + 1] = shuffle<Interleave<1>>(rows[i], rows[i + kLanes / 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) rows[i] = interleaved[i];
    }
}

}  // namespace ISA
