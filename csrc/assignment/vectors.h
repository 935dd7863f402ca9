// SIMD vectors of float or double, and aligned storage for the assignment solver.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

#include "../common/simd.h"

namespace ISA::assignment {

typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef float HalfWidthFloats __attribute__((vector_size(2 * kLanes)));
typedef int32_t HalfWidthInts __attribute__((vector_size(2 * kLanes)));

template <class T>
struct VectorTypes;
template <>
struct VectorTypes<float> {
    using Values = F32;
    using Ints = I32;
};
template <>
struct VectorTypes<double> {
    using Values = Doubles;
    using Ints = HalfWidthInts;
};

template <class T>
using Vec = typename VectorTypes<T>::Values;
template <class T>
constexpr int kLaneCount = sizeof(Vec<T>) / sizeof(T);
template <class T>
constexpr T kMachineEpsilon = std::numeric_limits<T>::epsilon();
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr auto kLaneIndices = std::make_index_sequence<kLaneCount<T>>();

template <class T>
INLINE Vec<T> broadcast(T value) {
    return value - Vec<T>{};
}

// less_than_mask(a, b) sets one bit for each lane where a < b.
#if defined(__AVX512F__)
INLINE F32 minimum(F32 a, F32 b) { return _mm512_maskz_min_ps(0xffff, a, b); }
INLINE F32 maximum(F32 a, F32 b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE Doubles minimum(Doubles a, Doubles b) { return _mm512_maskz_min_pd(0xff, a, b); }
INLINE Doubles maximum(Doubles a, Doubles b) { return _mm512_maskz_max_pd(0xff, a, b); }
INLINE unsigned less_than_mask(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE unsigned less_than_mask(Doubles a, Doubles b) { return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE Doubles load_doubles(const float* source) { return _mm512_maskz_cvtps_pd(0xff, load<__m256>(source)); }
#elif defined(__AVX2__)
INLINE F32 minimum(F32 a, F32 b) { return _mm256_min_ps(a, b); }
INLINE F32 maximum(F32 a, F32 b) { return _mm256_max_ps(a, b); }
INLINE Doubles minimum(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }
INLINE Doubles maximum(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
INLINE unsigned less_than_mask(F32 a, F32 b) { return _mm256_movemask_ps(F32(a < b)); }
INLINE unsigned less_than_mask(Doubles a, Doubles b) { return _mm256_movemask_pd(Doubles(a < b)); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE Doubles load_doubles(const float* source) { return _mm256_cvtps_pd(load<__m128>(source)); }
#else
template <class V>
INLINE V minimum(V a, V b) {
    return a < b ? a : b;
}
template <class V>
INLINE V maximum(V a, V b) {
    return a > b ? a : b;
}
template <class V>
INLINE unsigned less_than_mask(V a, V b) {
    unsigned bits = 0;
    for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; ++lane)
        bits |= unsigned(a[lane] < b[lane]) << lane;
    return bits;
}
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
INLINE Doubles load_doubles(const float* source) {
    return __builtin_convertvector(load<HalfWidthFloats>(source), Doubles);
}
#endif

INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return fma(a, b, c); }
INLINE Doubles load_doubles(const double* source) { return load<Doubles>(source); }

using ISA::abs, ISA::sqrt;
INLINE Doubles abs(Doubles x) { return Doubles(U64(x) & 0x7fffffffffffffff); }
INLINE Doubles sqrt(Doubles x) {
    for (int lane = 0; lane < kLaneCount<double>; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
}

INLINE F32 pack_to_floats(Doubles low, Doubles high) {
    HalfWidthFloats a = __builtin_convertvector(low, HalfWidthFloats),
                    b = __builtin_convertvector(high, HalfWidthFloats);
#if defined(__AVX512F__)
    return _mm512_insertf32x8(_mm512_castps256_ps512(a), b, 1);
#elif defined(__AVX2__)
    return _mm256_set_m128(b, a);
#else
    return F32{a[0], a[1], b[0], b[1]};
#endif
}

template <class T, class Input>
INLINE Vec<T> load_as(const Input* source) {
    if constexpr (std::is_same_v<T, Input>)
        return load<Vec<T>>(source);
    else if constexpr (std::is_same_v<T, double>)
        return load_doubles(source);
    else
        return pack_to_floats(load_doubles(source), load_doubles(source + kLaneCount<double>));
}

// Selects the lanes kSourceLane from the concatenation of a and b.
template <size_t... kSourceLane, class V>
INLINE V shuffle(V a, V b) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kSourceLane...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kSourceLane...});
#endif
}

template <int kDistance, class V, size_t... kLane>
INLINE V swap_lanes(V values, std::index_sequence<kLane...>) {
    return shuffle<(kLane ^ kDistance)...>(values, values);
}

template <int kHalf, class V, size_t... kLane>
INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
    constexpr size_t kCount = sizeof...(kLane);
    return shuffle<(kLane % 2 * kCount + kHalf * kCount / 2 + kLane / 2)...>(a, b);
}

template <class T>
INLINE void transpose(Vec<T>* block) {
    constexpr int kHalf = kLaneCount<T> / 2;
#pragma GCC unroll 4
    for (int stage = 1; stage < kLaneCount<T>; stage *= 2) {
        Vec<T> next[kLaneCount<T>];
        for (int k = 0; k < kHalf; ++k) {
            next[2 * k] = interleave<0>(block[k], block[k + kHalf], kLaneIndices<T>);
            next[2 * k + 1] = interleave<1>(block[k], block[k + kHalf], kLaneIndices<T>);
        }
        for (int k = 0; k < kLaneCount<T>; ++k) block[k] = next[k];
    }
}

// Reduces all lanes with combine, and broadcasts the result.
template <class T, int kDistance = kLaneCount<T> / 2, class Combine>
INLINE Vec<T> reduce_lanes(Vec<T> values, Combine combine) {
    if constexpr (kDistance == 0)
        return values;
    else
        return reduce_lanes<T, kDistance / 2>(combine(values, swap_lanes<kDistance>(values, kLaneIndices<T>)),
                                              combine);
}

template <class T>
INLINE Vec<T> reduce_min(Vec<T> values) {
    return reduce_lanes<T>(values, [](auto a, auto b) { return minimum(a, b); });
}

INLINE double reduce_sum(Doubles values) {
    return reduce_lanes<double>(values, [](auto a, auto b) { return a + b; })[0];
}

template <class T, size_t... kLane>
INLINE Vec<T> gather(const T* source, const int32_t* indices, std::index_sequence<kLane...>) {
    return Vec<T>{source[indices[kLane]]...};
}

// Rows are padded to whole panels, so that no loop has a remainder.
template <class T>
constexpr int kPanelWidth = kLaneCount<T> * (kLanes == 16 ? 4 : 2);
template <class T>
constexpr int pad_to_panel(int count) {
    return (count + kPanelWidth<T> - 1) / kPanelWidth<T> * kPanelWidth<T>;
}

// The minimum number of rows per thread, if one row processes row_work elements.
inline int64_t compute_grain_size(int64_t row_work) { return 1 + (1 << 15) / std::max<int64_t>(row_work, 1); }

// Aligned storage, uninitialized unless a value is given.
template <class T>
class Buffer {
  public:
    explicit Buffer(size_t count) {
        // Use huge pages for a large matrix, whose page faults would cost more than filling it.
        size_t bytes = count * sizeof(T), alignment = bytes >= (size_t(32) << 20) ? 2 << 20 : 64;
        memory_.reset(std::malloc(bytes + alignment));
        if (!memory_) throw std::bad_alloc();
        values_ = reinterpret_cast<T*>((uintptr_t(memory_.get()) + alignment - 1) / alignment * alignment);
#ifdef MADV_HUGEPAGE
        if (alignment > 64) madvise(values_, bytes, MADV_HUGEPAGE);
#endif
    }
    Buffer(size_t count, T value) : Buffer(count) { std::fill_n(values_, count, value); }

    operator T*() const { return values_; }

  private:
    struct Free {
        void operator()(void* memory) const { std::free(memory); }
    };
    std::unique_ptr<void, Free> memory_;
    T* values_;
};

// The median of value(k) over up to 15 evenly spaced k below count.
template <class Value>
auto estimate_median(int count, Value value) {
    constexpr int kSamples = 15;
    decltype(value(0)) samples[kSamples];
    int sample_count = std::min(count, kSamples);
    for (int k = 0; k < sample_count; ++k)
        samples[k] = value(int((2 * k + 1) * int64_t(count) / (2 * sample_count)));
    std::nth_element(samples, samples + sample_count / 2, samples + sample_count);
    return samples[sample_count / 2];
}

}  // namespace ISA::assignment
