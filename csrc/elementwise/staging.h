// Copies between a strided plane of a tensor and a dense fp32 buffer.
#pragma once

#include <algorithm>
#include <type_traits>

#include "convert.h"
#include "shuffle.h"

namespace ISA {

// In floats. An odd number of cache lines, which avoids conflict misses between buffers.
constexpr int64_t kStagingBufferSize = kMaxTileSize + 2 * 128 + 16;

// Strides are in elements.
struct PlaneLayout {
    int64_t row_count, column_count, row_stride, column_stride;
};

// kGather copies from the tensor to the buffer, and kScatter from the buffer to the tensor.
enum Direction { kGather, kScatter };

// Iterates over the starts of vectors that cover [0, count), for count >= kLanes. The last vector overlaps
// the previous one.
#define FOR_EACH_VECTOR(i, count)                 \
    for (int64_t next = 0, i = 0; next < (count); \
         next += kLanes, i = std::min<int64_t>(next, (count) - kLanes))

template <Direction D, class T>
INLINE void copy_vector(float* buffer, T* tensor) {
    if constexpr (D == kGather)
        store_f32(buffer, load_f32(tensor));
    else
        store_f32(tensor, load_f32(buffer));
}

template <Direction D, class T>
INLINE void copy_strided(float* buffer, T* tensor, int64_t count, int64_t stride) {
    if (stride == 1 && count >= kLanes) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < count - kLanes; i += kLanes) copy_vector<D>(buffer + i, tensor + i);
        copy_vector<D>(buffer + count - kLanes, tensor + count - kLanes);
    } else if (D == kGather && stride == 2) {
        // The second vector starts one element early, so that it does not read past the end of the tensor.
        int64_t i = 0;
        for (; i + kLanes <= count; i += kLanes)
            store(buffer + i,
                  shuffle<Deinterleave>(load_f32(tensor + 2 * i), load_f32(tensor + 2 * i + kLanes - 1)));
        for (; i < count; ++i) buffer[i] = load_scalar(tensor + 2 * i);
    } else if constexpr (D == kGather) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) buffer[i] = load_scalar(tensor + i * stride);
    } else if constexpr (std::is_same_v<T, float>) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) tensor[i * stride] = buffer[i];
    } else {
        for (int64_t i = 0; i < count; i += kLanes) {
            T lanes[kLanes] = {};
            copy_vector<D>(buffer + i, lanes);
            for (int64_t j = 0; j < std::min<int64_t>(kLanes, count - i); ++j)
                tensor[(i + j) * stride] = lanes[j];
        }
    }
}

template <Direction D, class T>
void copy_transposed(float* buffer, int64_t pitch, T* tensor, PlaneLayout layout) {
    FOR_EACH_VECTOR (column, layout.column_count) {
        FOR_EACH_VECTOR (row, layout.row_count) {
            float* buffer_block = buffer + row * pitch + column;
            T* tensor_block = tensor + column * layout.column_stride + row;
            F32 block[kLanes];
#pragma GCC unroll 16
            for (int i = 0; i < kLanes; ++i)
                block[i] = D == kGather ? load_f32(tensor_block + i * layout.column_stride)
                                        : load_f32(buffer_block + i * pitch);
            transpose(block);
#pragma GCC unroll 16
            for (int i = 0; i < kLanes; ++i) {
                if constexpr (D == kGather)
                    store_f32(buffer_block + i * pitch, block[i]);
                else
                    store_f32(tensor_block + i * layout.column_stride, block[i]);
            }
        }
    }
}

// Copies a few interleaved channels to or from rows of the buffer that are `pitch` floats apart. With a
// constant channel count, the compiler turns the loop into shuffles.
template <Direction D, int RowCount, class T>
void copy_interleaved(float* __restrict buffer, int64_t pitch, T* tensor, int64_t column_count) {
    constexpr bool needs_conversion = !std::is_same_v<T, float>;
    float converted[needs_conversion ? kMaxTileSize + kLanes : 1];
    float* __restrict packed = needs_conversion ? converted : reinterpret_cast<float*>(tensor);
    if (needs_conversion && D == kGather) copy_strided<D>(packed, tensor, RowCount * column_count, 1);
#pragma GCC ivdep
    for (int64_t column = 0; column < column_count; ++column) {
#pragma GCC unroll 8
        for (int row = 0; row < RowCount; ++row) {
            if constexpr (D == kGather)
                buffer[row * pitch + column] = packed[column * RowCount + row];
            else
                packed[column * RowCount + row] = buffer[row * pitch + column];
        }
    }
    if (needs_conversion && D == kScatter) copy_strided<D>(packed, tensor, RowCount * column_count, 1);
}

// Returns false, and copies nothing, if no loop is compiled for `row_count`.
template <Direction D, class T>
bool try_copy_interleaved(float* buffer, int64_t pitch, T* tensor, int64_t row_count, int64_t column_count) {
    auto copy = row_count == 2   ? copy_interleaved<D, 2, T>
                : row_count == 3 ? copy_interleaved<D, 3, T>
                : row_count == 4 ? copy_interleaved<D, 4, T>
                : row_count == 8 ? copy_interleaved<D, 8, T>
                                 : nullptr;
    if (copy) copy(buffer, pitch, tensor, column_count);
    return copy;
}

// Copies `vector_count` contiguous vectors to or from consecutive staging buffers, one for each component.
template <Direction D, class T>
void copy_components(float* buffers, T* tensor, int64_t vector_count, int size) {
    // copy_interleaved converts 16-bit values through a buffer of one tile.
    bool fits = std::is_same_v<T, float> || size * vector_count <= kMaxTileSize;
    if (fits && try_copy_interleaved<D>(buffers, kStagingBufferSize, tensor, size, vector_count)) return;
    int transposed_size = vector_count < kLanes ? 0 : size / kLanes * kLanes;
    if (transposed_size)
        copy_transposed<D>(buffers, kStagingBufferSize, tensor, {transposed_size, vector_count, 1, size});
    for (int i = transposed_size; i < size; ++i)
        copy_strided<D>(buffers + i * kStagingBufferSize, tensor + i, vector_count, size);
}

// Gathers a few contiguous columns. If ColumnCount is 0, their count is taken from `layout`.
template <int ColumnCount, class T>
void gather_columns(float* __restrict buffer, const T* __restrict tensor, PlaneLayout layout) {
    int64_t column_count = ColumnCount ? ColumnCount : layout.column_count;
    for (int64_t row = 0; row < layout.row_count; ++row)
#pragma GCC unroll 4
        for (int64_t column = 0; column < column_count; ++column)
            buffer[row * column_count + column] = load_scalar(tensor + column * layout.column_stride + row);
}

// Gathers rows shorter than a vector. Each is loaded as a whole vector, unless that would read past the
// plane.
template <class T>
void gather_short_rows(float* buffer, T* tensor, PlaneLayout layout) {
    auto [row_count, column_count, row_stride, column_stride] = layout;
    int64_t row = 0, last_start = (row_count - 1) * row_stride + column_count - kLanes;
    for (; row < row_count && row * row_stride <= last_start; ++row)
        store(buffer + row * column_count, load_f32(tensor + row * row_stride));
    for (; row < row_count; ++row) {
        T lanes[kLanes] = {};
        std::copy_n(tensor + row * row_stride, column_count, lanes);
        F32 values = load_f32(lanes);
        store(buffer + row * column_count, values);
        while (row_stride == 0 && ++row < row_count) store(buffer + row * column_count, values);
    }
}

template <int ColumnCount, class T>
void broadcast_short_rows(float* __restrict buffer, const T* __restrict tensor, int64_t row_count) {
    for (int64_t row = 0; row < row_count; ++row)
        for (int column = 0; column < ColumnCount; ++column)
            buffer[row * ColumnCount + column] = load_scalar(tensor + row);
}

// Broadcasts one value along each row. It may write up to four vectors past the end of the plane.
template <class T>
void broadcast_rows(float* buffer, const T* tensor, PlaneLayout layout) {
    if (layout.row_stride == 1 && layout.column_count == 2)
        return broadcast_short_rows<2>(buffer, tensor, layout.row_count);
    if (layout.row_stride == 1 && layout.column_count == 3)
        return broadcast_short_rows<3>(buffer, tensor, layout.row_count);
    if (layout.row_stride == 1 && layout.column_count == 4)
        return broadcast_short_rows<4>(buffer, tensor, layout.row_count);
    if (layout.column_count == kLineSize) {
        for (int64_t row = 0; row < layout.row_count; ++row) {
            F32 value = splat(load_scalar(tensor + row * layout.row_stride));
            for (int i = 0; i < kLineSize; i += kLanes) store(buffer + row * kLineSize + i, value);
        }
        return;
    }
    for (int64_t row = 0; row < layout.row_count; ++row) {
        F32 value = splat(load_scalar(tensor + row * layout.row_stride));
        float* destination = buffer + row * layout.column_count;
        if (layout.column_count <= kLanes) {
            store(destination, value);
        } else {
            for (int64_t i = 0; i < layout.column_count; i += 4 * kLanes)
                for (int j = 0; j < 4; ++j) store(destination + i + j * kLanes, value);
        }
    }
}

template <Direction D, class T>
void copy_plane(float* buffer, T* tensor, PlaneLayout layout) {
    auto [row_count, column_count, row_stride, column_stride] = layout;
    if (D == kGather && column_stride == 0) return broadcast_rows(buffer, tensor, layout);
    if (row_stride == column_count * column_stride)
        return copy_strided<D>(buffer, tensor, row_count * column_count, column_stride);
    if (row_stride == 1 && column_stride != 1) {
        if (row_count >= kLanes && column_count >= kLanes)
            return copy_transposed<D>(buffer, column_count, tensor, layout);
        if (column_stride == row_count &&
            try_copy_interleaved<D>(buffer, column_count, tensor, row_count, column_count))
            return;
        if (D == kGather && column_count == 2) return gather_columns<2>(buffer, tensor, layout);
        if (D == kGather && column_count == 3) return gather_columns<3>(buffer, tensor, layout);
        if (D == kGather && column_count < kLanes) return gather_columns<0>(buffer, tensor, layout);
    }
    if (D == kGather && column_stride == 1 && column_count < kLanes)
        return gather_short_rows(buffer, tensor, layout);
    for (int64_t row = 0; row < row_count; ++row)
        copy_strided<D>(buffer + row * column_count, tensor + row * row_stride, column_count, column_stride);
}

}  // namespace ISA
