// Standard normal noise from Philox4x32-10 and the Box-Muller transform. Element e is output e % 4 of counter
// e / 4.
#pragma once

#include <algorithm>

#include "shuffle.h"

namespace ISA {

// A group is the output of one vector of counters. Interleaving several groups hides the multiplication
// latency.
constexpr int kPhiloxGroupSize = 4 * kLanes;
constexpr int kInterleavedGroupCount = kLanes == 16 ? 2 : 4;

// The 64-bit products of the even words.
INLINE U64 multiply_wide(U64 words, uint32_t factor) {
#if defined(__AVX512F__)
    return U64(_mm512_maskz_mul_epu32(0xff, __m512i(words), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
    return U64(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(factor)));
#elif defined(__SSE2__)
    return U64(_mm_mul_epu32(__m128i(words), _mm_set1_epi64x(factor)));
#else
    return (words & 0xffffffff) * factor;
#endif
}

// The low (Half = 0) or high (Half = 1) 32 bits of each product. Each four lanes are returned in the order 0,
// 2, 1, 3, which takes only one shuffle.
template <int Half>
INLINE U32 multiply_permuted(U32 words, uint32_t factor) {
    F32 even = F32(multiply_wide(U64(words), factor)), odd = F32(multiply_wide(U64(words) >> 32, factor));
    return U32(shuffle<QuadPattern<Half, Half + 2, Half + 4, Half + 6>>(even, odd));
}

template <int N>
INLINE F32 evaluate_polynomial(F32 x, const float (&coefficients)[N]) {
    F32 sum = splat(coefficients[N - 1]);
#pragma GCC unroll 8
    for (int i = N - 2; i >= 0; --i) sum = fma(sum, x, splat(coefficients[i]));
    return sum;
}

// -2 ln u, for u = (word + 1/2) / 2^32.
INLINE F32 compute_squared_radius(U32 words) {
    constexpr float kLogOverX[] = {-1.99999994f,  1.0000075f,   -0.66669212f,  0.499378139f,
                                   -0.398266958f, 0.345564121f, -0.322524958f, 0.197907015f};
    // The signed conversion is a single instruction, but gives word - 2^32 for a word with its top bit set.
    F32 u = fma(__builtin_convertvector(I32(words), F32), splat(0x1p-32f),
                I32(words) < 0 ? splat(1) : splat(0x1p-33f));
    I32 exponent = (I32(u) - 0x3f3504f3) >> 23;  // Leaves a mantissa between 1/sqrt(2) and sqrt(2).
    F32 x = F32(U32(u) - (U32(exponent) << 23)) - 1.f;
    return fma(x, evaluate_polynomial(x, kLogOverX), __builtin_convertvector(exponent, F32) * -1.38629436f);
}

// Interleaved pairs radius * (cos, sin) of the angle pi * int32(word) / 2^31. The first vector holds those of
// lanes 0 and 1 of each four lanes, and the second those of lanes 2 and 3.
INLINE std::pair<F32, F32> compute_normal_pairs(F32 squared_radius, U32 words) {
    constexpr float kSineOverX[] = {1.57079632f, -0.64596376f, 0.0796899183f, -0.00467414384f,
                                    0.000151671704f};
    constexpr float kCosine[] = {0.999999953f, -1.2336982f, 0.253650674f, -0.0208105152f, 0.000858134467f};
    // Dropping the top bit reduces the angle to [-pi/2, pi/2). A shift by pi only flips both signs.
    F32 x = __builtin_convertvector(I32(words << 1), F32) * 0x1p-31f;
    F32 radius = F32(U32(sqrt(abs(squared_radius))) ^ ((words + 0x40000000) & 0x80000000));
    F32 cosine = radius * evaluate_polynomial(x * x, kCosine),
        sine = radius * x * evaluate_polynomial(x * x, kSineOverX);
    return {shuffle<QuadPattern<0, 4, 1, 5>>(cosine, sine), shuffle<QuadPattern<2, 6, 3, 7>>(cosine, sine)};
}

class NormalGenerator {
  public:
    void set_seed(uint64_t seed) {
        for (uint32_t round = 0; round < 10; ++round) {
            round_keys_[round][0] = U32{} + uint32_t(seed) + round * 0x9E3779B9;
            round_keys_[round][1] = U32{} + uint32_t(seed >> 32) + round * 0xBB67AE85;
        }
    }

    // Writes the noise of `count` elements from `first_index` on. It may overwrite up to kPhiloxGroupSize + 3
    // more floats.
    __attribute__((noinline)) void generate(float* destination, int64_t first_index, int64_t count) const {
        int skipped_count = first_index % 4;
        for (int64_t position = 0, length; position < skipped_count + count; position += length) {
            uint64_t counter = first_index / 4 + position / 4;
            length =
                std::min<int64_t>(skipped_count + count - position, 4 * ((1ll << 32) - uint32_t(counter)));
            // The stages are separate loops, because a fused loop spills registers.
            int64_t interleaved_length = length / (kInterleavedGroupCount * kPhiloxGroupSize) *
                                         (kInterleavedGroupCount * kPhiloxGroupSize);
            generate_words<kInterleavedGroupCount>(destination + position, counter, interleaved_length);
            generate_words<1>(destination + position + interleaved_length, counter + interleaved_length / 4,
                              length - interleaved_length);
            convert_words_to_normals(destination + position, length);
        }
        if (skipped_count) std::memmove(destination, destination + skipped_count, count * sizeof(float));
    }

  private:
    // Writes four vectors per group, one for each output word. All counters must have the same high 32 bits.
    template <int GroupCount>
    INLINE void generate_words(float* destination, uint64_t counter, int64_t count) const {
        constexpr uint32_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
        // This assignment of counters to lanes gives the values in order, with shuffles only within four
        // lanes.
        U32 low_counters;
        for (int i = 0; i < kLanes; ++i) low_counters[i] = i % 4 * (kLanes / 4) + i / 4;
        low_counters += uint32_t(counter);
        for (int64_t offset = 0; offset < count; offset += GroupCount * kPhiloxGroupSize) {
            U32 words[GroupCount][4] = {};
#pragma GCC unroll 4
            for (auto& state : words)
                state[0] = low_counters, state[1] += uint32_t(counter >> 32), low_counters += kLanes;
            // Each round permutes the lanes of the high halves, which realigns them with the low halves of
            // the previous round. The last round has no successor, so it permutes both halves.
#pragma GCC unroll 10
            for (int round = 0; round < 10; ++round) {
#pragma GCC unroll 4
                for (auto& state : words) {
                    U32 a = state[0], c = state[2];
                    state[0] = multiply_permuted<1>(c, kMultipliers[1]) ^ (state[1] ^ round_keys_[round][0]);
                    state[2] = multiply_permuted<1>(a, kMultipliers[0]) ^ (state[3] ^ round_keys_[round][1]);
                    state[1] = round < 9 ? c * kMultipliers[1] : multiply_permuted<0>(c, kMultipliers[1]);
                    state[3] = round < 9 ? a * kMultipliers[0] : multiply_permuted<0>(a, kMultipliers[0]);
                }
            }
#pragma GCC unroll 16
            for (int i = 0; i < 4 * GroupCount; ++i)
                store(destination + offset + i * kLanes, words[i / 4][i % 4]);
        }
    }

    INLINE static void convert_words_to_normals(float* values, int64_t count) {
        for (float* group = values; group < values + count; group += kPhiloxGroupSize) {
            store(group, compute_squared_radius(load<U32>(group)));
            store(group + 2 * kLanes, compute_squared_radius(load<U32>(group + 2 * kLanes)));
        }
        for (float* group = values; group < values + count; group += kPhiloxGroupSize) {
            auto [a, c] = compute_normal_pairs(load<F32>(group), load<U32>(group + kLanes));
            auto [b, d] = compute_normal_pairs(load<F32>(group + 2 * kLanes), load<U32>(group + 3 * kLanes));
            store(group, shuffle<QuadPattern<0, 1, 4, 5>>(a, b));
            store(group + kLanes, shuffle<QuadPattern<2, 3, 6, 7>>(a, b));
            store(group + 2 * kLanes, shuffle<QuadPattern<0, 1, 4, 5>>(c, d));
            store(group + 3 * kLanes, shuffle<QuadPattern<2, 3, 6, 7>>(c, d));
        }
    }

    U32 round_keys_[10][2];
};

}  // namespace ISA
