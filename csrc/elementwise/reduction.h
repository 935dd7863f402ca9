// Sums of fp32 values in float64, in an order that depends only on how many there are.
//
// The order: the eight vectors of each chunk are added as a binary tree in fp32, and the result is added to
// one float64 accumulator per lane. The remaining whole vectors are added to the same accumulators. Then the
// lanes are added, and last the remaining scalars.
#pragma once

#include <algorithm>

#include "interpreter.h"

namespace ISA {

typedef double F64 __attribute__((vector_size(4 * kLanes)));
typedef float HalfF32 __attribute__((vector_size(2 * kLanes)));

// Adds the low half of `values` to `low`, and the high half to `high`.
INLINE void accumulate_vector(F64& low, F64& high, F32 values) {
    low += __builtin_convertvector(load<HalfF32>(&values), F64);
    high += __builtin_convertvector(load<HalfF32>(reinterpret_cast<float*>(&values) + kLanes / 2), F64);
}

// The elementwise sum of eight vectors that are `stride` floats apart.
INLINE F32 sum_chunk_vectors(const float* values, int64_t stride) {
    static_assert(kRegisterCount == 8);
    auto sum_pair = [&](int i) {
        return load_f32(values + i * stride) + load_f32(values + (i + 1) * stride);
    };
    return (sum_pair(0) + sum_pair(2)) + (sum_pair(4) + sum_pair(6));
}

inline double sum_values(const float* values, int64_t count) {
    double sum = 0;
    int64_t i = 0;
    if (count >= kLanes) {
        F64 low = {}, high = {};
        for (; i + kChunkSize <= count; i += kChunkSize)
            accumulate_vector(low, high, sum_chunk_vectors(values + i, kLanes));
        for (; i + kLanes <= count; i += kLanes) accumulate_vector(low, high, load_f32(values + i));
        low += high;
        for (int lane = 0; lane < kLanes / 2; ++lane) sum += low[lane];
    }
    for (; i < count; ++i) sum += values[i];
    return sum;
}

// With a constant length, the compiler vectorizes across segments.
template <int Length>
void sum_short_segments(double* sums, const float* values, int64_t count) {
    for (int64_t segment = 0; segment < count / Length; ++segment) {
        double sum = 0;
        for (int i = 0; i < Length; ++i) sum += values[segment * Length + i];
        sums[segment] = sum;
    }
}

inline void sum_segments(double* sums, const float* values, int64_t count, int64_t segment_length) {
    if (segment_length == 1) return sum_short_segments<1>(sums, values, count);
    if (segment_length == 2) return sum_short_segments<2>(sums, values, count);
    if (segment_length == 3) return sum_short_segments<3>(sums, values, count);
    for (int64_t i = 0; i < count; i += segment_length) *sums++ = sum_values(values + i, segment_length);
}

// Sums each column of a row-major matrix that is written a tile at a time. Each column's sum is bitwise equal
// to sum_values of that column, so that a sample's sum does not depend on where the batch axis is in memory.
class ColumnAccumulator {
  public:
    void reset(int64_t row_count, int64_t column_count) {
        column_count_ = column_count, pending_row_count_ = 0;
        size_t capacity = std::min<int64_t>(row_count, kChunkSize) * column_count + kMaxTileSize + kChunkSize;
        if (pending_rows_.size() < capacity) pending_rows_.resize(capacity);
        lane_sums_.assign(row_count >= kLanes ? kLanes * column_count : 0, 0.0);
    }

    // Where to write the next tile. Up to a chunk past its end may be overwritten.
    float* get_write_address() { return pending_rows_.data() + pending_row_count_ * column_count_; }

    void append_rows(int64_t row_count) {
        const float* rows = pending_rows_.data();
        double* lane_sums = lane_sums_.data();
        int64_t stride = kLanes * column_count_;
        for (pending_row_count_ += row_count; pending_row_count_ >= kChunkSize;
             pending_row_count_ -= kChunkSize) {
            for (int64_t i = 0; i < stride; i += kLanes) {
                F64 low = load<F64>(lane_sums + i), high = load<F64>(lane_sums + i + kLanes / 2);
                accumulate_vector(low, high, sum_chunk_vectors(rows + i, stride));
                store(lane_sums + i, low), store(lane_sums + i + kLanes / 2, high);
            }
            rows += kRegisterCount * stride;
        }
        if (rows != pending_rows_.data())
            std::copy_n(rows, pending_row_count_ * column_count_, pending_rows_.data());
    }

    void store_sums(double* __restrict sums) {
        const float* rows = pending_rows_.data();
        double* lane_sums = lane_sums_.data();
        int64_t row_count = pending_row_count_, stride = lane_sums_.size();
        for (; row_count >= kLanes; row_count -= kLanes, rows += stride)
            for (int64_t i = 0; i < stride; ++i) lane_sums[i] += rows[i];
        std::fill_n(sums, column_count_, 0.0);
        for (int64_t low = 0, high = stride / 2; high < stride; low += column_count_, high += column_count_)
            for (int64_t i = 0; i < column_count_; ++i) sums[i] += lane_sums[low + i] + lane_sums[high + i];
        for (; row_count; --row_count, rows += column_count_)
            for (int64_t i = 0; i < column_count_; ++i) sums[i] += rows[i];
    }

  private:
    int64_t column_count_;
    int64_t pending_row_count_;  // Fewer than a chunk, between calls.
    std::vector<float> pending_rows_;
    std::vector<double> lane_sums_;  // [kLanes, column_count_], or empty if the matrix has fewer rows.
};

}  // namespace ISA
