// Loads and stores that convert between fp32 vectors and each storage type. Stores round to nearest even.
#pragma once

#include "../common/simd.h"
#include "kernel.h"

namespace ISA {

struct BFloat16 {
    uint16_t bits;
};
struct Float16 {
    uint16_t bits;
};
struct Boolean {
    uint8_t bits;
};

INLINE U32 load_u16_as_u32(const void* source) {
#if defined(__AVX512F__)
    return U32(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(source)));
#elif defined(__AVX2__)
    return U32(_mm256_cvtepu16_epi32(load<__m128i>(source)));
#else
    return __builtin_convertvector(load<U16>(source), U32);
#endif
}

INLINE F32 load_f32(const float* source) { return load<F32>(source); }

INLINE F32 load_f32(const BFloat16* source) { return F32(load_u16_as_u32(source) << 16); }

INLINE F32 load_f32(const Float16* source) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(source));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(source));
#else
    U32 half_bits = load_u16_as_u32(source), magnitude = half_bits & 0x7fff;
    U32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? U32{} + (224 << 23) : U32{} + (112 << 23));
    U32 subnormal = U32(__builtin_convertvector(I32(magnitude), F32) * 0x1p-24f);
    return F32((magnitude < 0x400 ? subnormal : normal) | (half_bits & 0x8000) << 16);
#endif
}

INLINE F32 load_f32(const Boolean* source) {
#if defined(__AVX512F__)
    I32 bytes = I32(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(source)));
#elif defined(__AVX2__)
    I32 bytes = I32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
#else
    I32 bytes = {source[0].bits, source[1].bits, source[2].bits, source[3].bits};
#endif
    return bytes != 0 ? splat(1) : F32{};
}

INLINE void store_f32(float* destination, F32 value) { store(destination, value); }

INLINE void store_f32(BFloat16* destination, F32 value) {
    U32 bits = U32(value);
    [[maybe_unused]] U32 rounded =
        (value == value ? bits + 0x7fff + (bits >> 16 & 1) : U32{} + 0x7fc00000) >> 16;
#if defined(__AVX512F__)
    __mmask16 is_odd = _mm512_test_epi32_mask(__m512i(bits), _mm512_set1_epi32(0x10000));
    __m512i rounding_bias =
        _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
    __m512i sum =
        _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000), _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q),
                              __m512i(bits), rounding_bias);
    U32 high_words = U32{0, 1, 2, 3, 4, 5, 6, 7} * 0x40004 + 0x30001;
    __m512i packed = _mm512_permutexvar_epi16(__m512i(high_words), sum);
    store(destination, load<U16>(&packed));
#elif defined(__AVX2__)
    store(destination, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(rounded)),
                                        _mm256_extracti128_si256(__m256i(rounded), 1)));
#else
    store(destination, __builtin_convertvector(rounded, U16));
#endif
}

INLINE void store_f32(Float16* destination, F32 value) {
#if defined(__AVX512F__)
    store(destination, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    store(destination, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
    F32 magnitude = abs(value);
    U32 bits = U32(magnitude);
    U32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    U32 subnormal = U32(magnitude + 0.5f) - 0x3f000000;  // Adding 0.5 rounds to a multiple of 2^-24.
    U32 infinity_or_nan = magnitude == magnitude ? U32{} + 0x7c00 : U32{} + 0x7e00;
    U32 half_bits = magnitude < 0x1p-14f ? subnormal : magnitude < 65536.f ? normal : infinity_or_nan;
    store(destination, __builtin_convertvector(half_bits | (U32(value) >> 16 & 0x8000), U16));
#endif
}

INLINE void store_f32(Boolean*, F32) {}  // No output is boolean.

template <class T>
INLINE float load_scalar(const T* source) {
    T lanes[kLanes] = {*source};
    return load_f32(lanes)[0];
}

INLINE float load_scalar(const float* source) { return *source; }
INLINE float load_scalar(const Boolean* source) { return source->bits != 0; }
INLINE float load_scalar(const BFloat16* source) {
    return __builtin_bit_cast(float, uint32_t(source->bits) << 16);
}

#if defined(__AVX2__)
INLINE float load_scalar(const Float16* source) { return _cvtsh_ss(source->bits); }
#endif

// Calls `visitor` with `address` cast to a pointer to its storage type.
template <class Visitor>
INLINE auto visit_typed(SlotType type, char* address, Visitor visitor) {
    switch (type) {
        case SlotType::bf16:
            return visitor(reinterpret_cast<BFloat16*>(address));
        case SlotType::f16:
            return visitor(reinterpret_cast<Float16*>(address));
        case SlotType::boolean:
            return visitor(reinterpret_cast<Boolean*>(address));
        default:
            return visitor(reinterpret_cast<float*>(address));
    }
}

INLINE int get_item_size(SlotType type) {
    return visit_typed(type, nullptr, [](auto* pointer) { return int(sizeof *pointer); });
}

}  // namespace ISA
