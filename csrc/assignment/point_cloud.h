// A point cloud and the norms of its points.
#pragma once

#include "../common/threads.h"
#include "vectors.h"

namespace ISA::assignment {

// The sign is applied last, because GCC does not fold a negation into the multiply-add.
struct NegativeProduct {
    static constexpr float kSign = -1;
    static INLINE double compute(double x, double y) { return x * y; }
    template <class V>
    static INLINE V add(V x, V y, V total) {
        return multiply_add(x, y, total);
    }
};

struct SquaredDistance {
    static constexpr float kSign = 1;
    static INLINE double compute(double x, double y) { return (x - y) * (x - y); }
    template <class V>
    static INLINE V add(V x, V y, V total) {
        return multiply_add(x - y, x - y, total);
    }
};

template <class Term, class Input>
INLINE double sum_terms(const Input* a, const Input* b, int64_t dimension) {
    constexpr int kStride = kLaneCount<double>;
    Doubles sums[4] = {};
    auto add = [&](Doubles& destination, int64_t k) {
        destination = Term::add(load_doubles(a + k), load_doubles(b + k), destination);
    };
    int64_t k = 0;
    for (; k + 4 * kStride <= dimension; k += 4 * kStride)
        for (int part = 0; part < 4; ++part) add(sums[part], k + part * kStride);
    for (; k + kStride <= dimension; k += kStride) add(sums[0], k);
    double total = reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; k < dimension; ++k) total += Term::compute(a[k], b[k]);
    return total;
}

template <class Input>
double dot(const Input* a, const Input* b, int64_t dimension) {
    return sum_terms<NegativeProduct>(a, b, dimension);
}

template <class Input>
struct PointCloud {
    PointCloud(const Input* points, int size, int64_t dimension)
        : points(points), size(size), dimension(dimension), norm(pad_to_panel<float>(size), 0) {
        parallel_for(size, compute_grain_size(dimension), [&](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i) norm[i] = std::sqrt(dot(point(i), point(i), dimension));
        });
        for (int i = 0; i < size; ++i)
            max_norm = std::max(max_norm, norm[i] >= 0 ? norm[i] : kInfinity<double>);
    }

    const Input* point(int64_t i) const { return points + i * dimension; }

    // Whether most points are much closer to each other than to the origin.
    bool is_off_center() const {
        int sample_count = std::min(size, 5), correlated_count = 0;
        for (int k = 0; k < sample_count; ++k) {
            int i = k * size / sample_count, j = (i + size / 2) % size;
            correlated_count +=
                dot(point(i), point(j), dimension) > 0.47 * (norm[i] * norm[i] + norm[j] * norm[j]);
        }
        return 2 * correlated_count > sample_count;
    }

    // Returns the points minus a median of three medians of three, which is robust to a few outliers.
    Buffer<double> make_centered() const {
        auto median = [](Input a, Input b, Input c) {
            return std::max(std::min(a, b), std::min(std::max(a, b), c));
        };
        const Input* sample[9];
        for (int k = 0; k < 9; ++k) sample[k] = point((2 * k + 1) * size / 18);
        Buffer<double> center(dimension), copy(size * dimension);
        for (int64_t k = 0; k < dimension; ++k)
            center[k] = median(median(sample[0][k], sample[3][k], sample[6][k]),
                               median(sample[1][k], sample[4][k], sample[7][k]),
                               median(sample[2][k], sample[5][k], sample[8][k]));
        parallel_for(size, compute_grain_size(dimension), [&](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i)
                for (int64_t k = 0; k < dimension; ++k) copy[i * dimension + k] = point(i)[k] - center[k];
        });
        return copy;
    }

    const Input* points;
    int size;
    int64_t dimension;
    std::vector<double> norm;
    double max_norm = 0;  // Infinite if a point is not finite.
};

// Roughly the largest relevant difference between two inner products.
template <class Input>
double estimate_product_range(const PointCloud<Input>& rows, const PointCloud<Input>& columns) {
    return rows.max_norm * columns.max_norm / std::sqrt(std::max(1.0, rows.dimension / 16.0));
}

}  // namespace ISA::assignment
