// Sums of squared geodesic distances between two batches of samples, each of which is a set of points.
#pragma once

#include "../common/threads.h"
#include "assign.h"
#include "vectors.h"

namespace ISA::assignment {

// acos(cosine)^2 for a cosine in [0, 1], to a relative error of 6e-13. The polynomial interpolates
// acos(1 - u)^2 / u at Chebyshev nodes.
INLINE Doubles compute_squared_acute_angle(Doubles cosine) {
    constexpr double kCoefficients[] = {-0.001050689523773534, 0.0024835932667234104,  -0.003376130114442534,
                                        0.003233844478797566,  -0.0016840400042253472, 0.001458490192795075,
                                        0.0012745225187832227, 0.0038972954447831897,  0.010152427825320212,
                                        0.02857190802454896,   0.08888886997066703,    0.3333333336255437,
                                        1.999999999999258};
    Doubles u = maximum(1 - cosine, Doubles{}), total = broadcast(0.0002176745661667415);
#pragma GCC unroll 13
    for (double coefficient : kCoefficients) total = multiply_add(total, u, broadcast(coefficient));
    return total * u;
}

// A geometry converts a point to `width` coordinates, folds the coordinates of two points with `accumulate`,
// and maps the result to their squared distance with `finish`.
struct TorusGeometry {
    static constexpr int width = 1;
    double period;

    void convert(const double* point, double* turns) const { *turns = *point / period; }
    INLINE Doubles accumulate(Doubles x, Doubles y, Doubles) const { return x - y; }
    INLINE Doubles finish(Doubles turns) const {
        turns -= (turns + 0x1.8p52) - 0x1.8p52;  // Subtracts the nearest integer.
        return turns * turns * (period * period);
    }
};

inline void normalize(const double* point, int width, double* unit) {
    double squared_norm = 0;
    for (int k = 0; k < width; ++k) squared_norm += point[k] * point[k];
    const double scale = 1 / std::sqrt(squared_norm);
    for (int k = 0; k < width; ++k) unit[k] = point[k] * scale;
}

struct SphereGeometry {
    int width;

    void convert(const double* point, double* unit) const { normalize(point, width, unit); }
    INLINE Doubles accumulate(Doubles x, Doubles y, Doubles dot) const { return multiply_add(x, y, dot); }
    INLINE Doubles finish(Doubles cosine) const {
        Doubles acute = compute_squared_acute_angle(maximum(cosine, -cosine)), obtuse;
        for (int lane = 0; lane < kLaneCount<double>; ++lane) obtuse[lane] = std::sqrt(acute[lane]);
        obtuse = M_PI - obtuse;
        return cosine < 0 ? obtuse * obtuse : acute;
    }
};

struct RotationGeometry {
    static constexpr int width = 4;
    bool is_matrix;

    // For a rotation matrix, `outer` is 4 q q^T. One power iteration from its largest column gives the
    // quaternion of the nearest rotation, to second order in the matrix's rounding error.
    void convert(const double* m, double* quaternion) const {
        if (!is_matrix) return normalize(m, 4, quaternion);
        const double outer[4][4] = {{1 + m[0] + m[4] + m[8], m[7] - m[5], m[2] - m[6], m[3] - m[1]},
                                    {m[7] - m[5], 1 + m[0] - m[4] - m[8], m[1] + m[3], m[2] + m[6]},
                                    {m[2] - m[6], m[1] + m[3], 1 - m[0] + m[4] - m[8], m[5] + m[7]},
                                    {m[3] - m[1], m[2] + m[6], m[5] + m[7], 1 - m[0] - m[4] + m[8]}};
        int largest = 0;
        for (int k = 1; k < 4; ++k) largest = outer[k][k] > outer[largest][largest] ? k : largest;
        double product[4] = {};
        for (int k = 0; k < 4; ++k)
            for (int l = 0; l < 4; ++l) product[l] += outer[k][l] * outer[largest][k];
        normalize(product, 4, quaternion);
    }
    INLINE Doubles accumulate(Doubles x, Doubles y, Doubles dot) const { return multiply_add(x, y, dot); }
    INLINE Doubles finish(Doubles dot) const { return 4 * compute_squared_acute_angle(maximum(dot, -dot)); }
};

// Each SIMD lane holds one column, and a panel of columns is reused for all rows.
template <class Geometry>
void fill_costs(Geometry geometry, const GeodesicProblem& problem, double* costs, CancellationToken& token) {
    constexpr int kVectors = 4, kColumns = kVectors * kLaneCount<double>;
    const int64_t size = problem.size, point_count = problem.point_count, width = geometry.width;
    const int64_t sample_width = point_count * width, input_width = problem.point_width;
    Buffer<double> rows(size * sample_width);
    parallel_for(size * point_count, compute_grain_size(8 * width), [&](int64_t begin, int64_t end) {
        for (int64_t k = begin; k < end; ++k)
            geometry.convert(problem.data + k * input_width, rows + k * width);
    });
    const int64_t panel_count = (size + kColumns - 1) / kColumns;
    parallel_for(panel_count, compute_grain_size(size * sample_width), [&](int64_t begin, int64_t end) {
        Buffer<double> panel(sample_width * kColumns, 0), point(width);
        for (int64_t first = begin * kColumns; first < end * kColumns; first += kColumns) {
            const int64_t column_count = std::min<int64_t>(kColumns, size - first);
            for (int64_t j = 0; j < column_count; ++j)
                for (int64_t p = 0; p < point_count; ++p) {
                    geometry.convert(problem.noise + ((first + j) * point_count + p) * input_width, point);
                    for (int k = 0; k < width; ++k) panel[(p * width + k) * kColumns + j] = point[k];
                }
            for (int64_t i = 0; i < size && (i % 64 || !token.is_cancelled()); ++i) {
                Doubles totals[kVectors] = {};
                for (int64_t p = 0; p < point_count; ++p) {
                    if (problem.mask && !problem.mask[i * point_count + p]) continue;
                    Doubles sums[kVectors] = {};
                    for (int k = 0; k < geometry.width; ++k) {
                        const Doubles x = broadcast(rows[i * sample_width + p * width + k]);
                        const double* y = panel + (p * width + k) * kColumns;
#pragma GCC unroll 4
                        for (int v = 0; v < kVectors; ++v)
                            sums[v] =
                                geometry.accumulate(x, load<Doubles>(y + v * kLaneCount<double>), sums[v]);
                    }
#pragma GCC unroll 4
                    for (int v = 0; v < kVectors; ++v) totals[v] += geometry.finish(sums[v]);
                }
                double results[kColumns];
                for (int v = 0; v < kVectors; ++v) store(results + v * kLaneCount<double>, totals[v]);
                std::copy_n(results, column_count, costs + i * size + first);
            }
        }
    });
    token.throw_if_cancelled();
}

}  // namespace ISA::assignment
