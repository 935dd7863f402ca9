// Costs that sum squared geodesic distances over the factors of a product, and over the points of a factor.
#pragma once

#include "assign.h"
#include "costs.h"
#include "geometries.h"
#include "point_cloud.h"

namespace ISA::assignment {

// Adds lower bounds of one factor's costs to `matrix`, from float points [size, point_count, width]. Each
// SIMD lane holds one column, and a panel of columns and points is reused for all rows.
template <class Geometry>
void add_lower_bounds(const Geometry geometry, const Factor& factor, const float* rows, const float* columns,
                      Matrix<float>& matrix, CancellationToken& token) {
    constexpr int kVectors = 4, kColumns = kVectors * kLanes, kPanelDepth = 256;
    const int64_t size = matrix.size, point_count = factor.point_count, width = geometry.width;
    const int64_t panel_points = std::min(point_count, 1 + kPanelDepth / width);
    const double rounding_count = width + panel_points + point_count / panel_points + 16;
    const F32 scale = splat(1 - geometry.relative_error - rounding_count * 0.51 * kMachineEpsilon<float>);

    auto add_panel = [&](int64_t first_column, int64_t first_point, int64_t count, float* panel) {
        for (int64_t j = 0; j < kColumns; ++j) {
            const float* source =
                columns + (std::min(first_column + j, size - 1) * point_count + first_point) * width;
            for (int64_t k = 0; k < count * width; ++k) panel[k * kColumns + j] = source[k];
        }
        for (int64_t i = 0; i < size; ++i) {
            const float* row = rows + (i * point_count + first_point) * width;
            const bool* mask = factor.mask ? factor.mask + i * point_count + first_point : nullptr;
            F32 totals[kVectors] = {};
            for (int64_t p = 0; p < count; ++p) {
                if (mask && !mask[p]) continue;
                F32 sums[kVectors] = {};
                for (int k = 0; k < geometry.width; ++k)
#pragma GCC unroll 4
                    for (int v = 0; v < kVectors; ++v)
                        sums[v] = geometry.accumulate(
                            splat(row[p * width + k]),
                            load<F32>(panel + (p * width + k) * kColumns + v * kLanes), sums[v]);
#pragma GCC unroll 4
                for (int v = 0; v < kVectors; ++v) totals[v] += geometry.finish(sums[v]);
            }
            float* entries = matrix.entries + i * matrix.stride + first_column;
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v)
                if (first_column + v * kLanes < matrix.stride)
                    store(entries + v * kLanes,
                          multiply_add(scale, totals[v], load<F32>(entries + v * kLanes)));
        }
    };
    parallel_for((size + kColumns - 1) / kColumns, compute_grain_size(size * point_count * width),
                 [&](int64_t begin, int64_t end) {
                     Buffer<float> panel(panel_points * width * kColumns);
                     for (int64_t index = begin; index < end; ++index)
                         for (int64_t p = 0; p < point_count && !token.is_cancelled(); p += panel_points)
                             add_panel(index * kColumns, p, std::min(panel_points, point_count - p), panel);
                 });
    token.throw_if_cancelled();
}

using ExactCost = std::function<double(int64_t row, int64_t column)>;

// Both add a factor's lower bounds to `matrix`, and return its exact cost. Euclidean points are float.
inline ExactCost add_euclidean_factor(const Factor& factor, Matrix<float>& matrix, CancellationToken& token) {
    auto rows = static_cast<const float*>(factor.data), columns = static_cast<const float*>(factor.noise);
    add_lower_bounds(EuclideanGeometry{int(factor.point_width)}, factor, rows, columns, matrix, token);
    return [=](int64_t i, int64_t j) {
        const int64_t count = factor.point_count, width = factor.point_width;
        double total = 0;
        for (int64_t first = 0, last = count; first < count;
             first = last + 1) {  // Each run of selected points.
            if (const bool* mask = factor.mask) {
                first =
                    std::find(mask + i * count + first, mask + (i + 1) * count, true) - (mask + i * count);
                last =
                    std::find(mask + i * count + first, mask + (i + 1) * count, false) - (mask + i * count);
            }
            total +=
                sum_terms<SquaredDistance>(rows + (i * count + first) * width,
                                           columns + (j * count + first) * width, (last - first) * width);
        }
        return total;
    };
}

template <class Geometry>
ExactCost add_curved_factor(const Geometry geometry, const Factor& factor, Matrix<float>& matrix,
                            CancellationToken& token) {
    const int64_t size = matrix.size, count = factor.point_count, width = geometry.width;
    const int64_t stride = (count + kLaneCount<double> - 1) / kLaneCount<double> * kLaneCount<double>;
    // Both hold the data and then the noise. An invalid point is NaN in `floats`, and 0 in `doubles`, whose
    // layout [sample, coordinate, point] puts one point in each SIMD lane.
    Buffer<float> floats(2 * size * count * width);
    auto doubles = std::make_shared<Buffer<double>>(2 * size * width * stride);
    auto weights = std::make_shared<Buffer<double>>(size * stride);
    parallel_for(2 * size, compute_grain_size(4 * count * width), [&](int64_t begin, int64_t end) {
        std::vector<double> point(width);
        for (int64_t sample = begin; sample < end; ++sample) {
            const MatrixView input{sample < size ? factor.data : factor.noise, count * factor.point_width,
                                   factor.is_double};
            input.slice_from_row(sample % size).visit([&](auto* points) {
                for (int64_t p = 0; p < stride; ++p) {
                    bool is_valid =
                        p < count && geometry.convert(points + p * factor.point_width, point.data());
                    for (int k = 0; k < geometry.width; ++k) {
                        (*doubles)[(sample * width + k) * stride + p] = is_valid ? point[k] : 0;
                        if (p < count) floats[(sample * count + p) * width + k] = is_valid ? point[k] : NAN;
                    }
                    if (sample < size)
                        (*weights)[sample * stride + p] =
                            p < count && (!factor.mask || factor.mask[sample * count + p]);
                }
            });
        }
    });
    add_lower_bounds(geometry, factor, floats, floats + size * count * width, matrix, token);
    return [=](int64_t i, int64_t j) {
        const double *row = *doubles + i * width * stride, *column = *doubles + (size + j) * width * stride;
        Doubles total{};
        for (int64_t p = 0; p < stride; p += kLaneCount<double>) {
            Doubles sum{};
            for (int k = 0; k < geometry.width; ++k)
                sum = geometry.accumulate(load<Doubles>(row + k * stride + p),
                                          load<Doubles>(column + k * stride + p), sum);
            total = multiply_add(geometry.finish(sum), load<Doubles>(*weights + i * stride + p), total);
        }
        return reduce_sum(total);
    };
}

class GeodesicCosts : public CachingMatrix<float> {
  public:
    GeodesicCosts(const std::vector<Factor>& factors, int size, CancellationToken& token)
        : CachingMatrix(size) {
        std::fill_n(&entries[0], size * stride, 0.0f);
        for (const Factor& factor : factors) {
            if (factor.point_count == 0 || factor.point_width == 0) continue;
            exact_costs_.push_back(add_factor(factor, token));
            exact_cost_work += factor.point_count * factor.point_width;
            if (factor.kind == GeometryKind::kSphere || factor.kind == GeometryKind::kRotation)
                resolution += 1e-8 * factor.point_count;
        }
        F32 low = splat(kInfinity<float>), high = -low, non_finite{};
        for (int64_t k = 0; k < size * stride; k += kLanes) {
            F32 entry = load<F32>(entries + k);
            low = minimum(low, entry), high = maximum(high, entry), non_finite += entry - entry;
        }
        cost_range = -reduce_min<float>(-high)[0] - reduce_min<float>(low)[0];
        for (int lane = 0; lane < kLanes; ++lane) cost_range += non_finite[lane];
    }

    INLINE auto bound_distances(int i) const { return row(i); }

    double compute_distance(int i, int j) const {
        double total = 0;
        for (const ExactCost& exact_cost : exact_costs_) total += exact_cost(i, j);
        return total;
    }

    double cost_range;      // It is NaN if a point that counts is invalid.
    double resolution = 0;  // Inner products cannot rank pairs whose distances are below this.

  protected:
    double compute_uncached_cost(int i, int j) const override { return compute_distance(i, j); }

  private:
    ExactCost add_factor(const Factor& factor, CancellationToken& token) {
        if (factor.kind == GeometryKind::kEuclidean) return add_euclidean_factor(factor, *this, token);
        if (factor.kind == GeometryKind::kTorus)
            return add_curved_factor(TorusGeometry{factor.period}, factor, *this, token);
        if (factor.kind == GeometryKind::kSphere)
            return add_curved_factor(SphereGeometry{int(factor.point_width)}, factor, *this, token);
        return add_curved_factor(RotationGeometry{factor.point_width == 9}, factor, *this, token);
    }

    std::vector<ExactCost> exact_costs_;
};

}  // namespace ISA::assignment
