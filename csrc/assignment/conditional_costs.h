// Distances between samples, plus a weight times the squared distances between the rows' conditions. The
// weight is the largest at which a given number of pairs cost no more than their row's diagonal.
#pragma once

#include <functional>
#include <mutex>

#include "point_costs.h"

namespace ISA::assignment {

// Turns lower bounds of the negative inner products of two point clouds into those of their squared
// distances.
template <class Products>
class DistanceBounds {
  public:
    DistanceBounds(const Products& products, const std::vector<double>& row_norms,
                   const std::vector<double>& column_norms)
        : products_(products), row_terms_(square_down(row_norms)), column_terms_(square_down(column_norms)) {}

    INLINE auto row(int i) const {
        return [product = products_.row(i), x = row_terms_[i], y = column_terms_.data()](int64_t j) {
            return maximum(multiply_add(splat(2), product(j), x + load<F32>(y + j)), F32{});
        };
    }

  private:
    // The margin covers the rounding errors of the sums in `row`.
    static std::vector<float> square_down(const std::vector<double>& norms) {
        std::vector<float> squares(norms.size());
        for (size_t i = 0; i < norms.size(); ++i)
            squares[i] = norms[i] * norms[i] * (1 - 4.0 * kMachineEpsilon<float>);
        return squares;
    }

    const Products& products_;
    const std::vector<float> row_terms_, column_terms_;
};

// The squared distances between two point clouds, with the interface of GeodesicCosts. The entries are their
// products, until ConditionalCosts replaces them.
template <class Input>
class PointDistances : public PointCostMatrix<float, Input, NegativeProduct> {
  public:
    PointDistances(const PointCloud<Input>& rows, const PointCloud<Input>& columns, CancellationToken& token)
        : PointCostMatrix<float, Input, NegativeProduct>(rows, columns, token),
          cost_range(2 * estimate_product_range(rows, columns)),
          bounds_(*this, rows.norm, columns.norm) {}

    INLINE auto bound_distances(int i) const { return bounds_.row(i); }

    double compute_distance(int i, int j) const {
        return sum_terms<SquaredDistance>(this->rows_.point(i), this->columns_.point(j), this->dimension_);
    }

    const double cost_range, resolution = 0;

  private:
    const DistanceBounds<Matrix<float>> bounds_;
};

// Distances is PointDistances or GeodesicCosts. `add_conditions` turns its entries into those of the whole
// cost.
template <class Distances, class ConditionProducts>
class ConditionalCosts : public Distances {
  public:
    template <class... Arguments>
    ConditionalCosts(const PointCloud<double>& conditions, const ConditionProducts& condition_products,
                     Arguments&... distance_arguments)
        : Distances(distance_arguments...),
          conditions_(conditions),
          condition_bounds_(condition_products, conditions.norm, conditions.norm),
          diagonal_(conditions.size) {}

    void add_conditions(int64_t eligible_count, CancellationToken& token) {
        for (int i = 0; i < this->size; ++i) diagonal_[i] = this->compute_distance(i, i);
        weight = find_weight(eligible_count, token);
        const F32 lower_weight = splat(weight * (1 - 2.0 * kMachineEpsilon<float>));
        parallel_for(this->size, compute_grain_size(this->size), [&](int64_t begin, int64_t end) {
            for (int i = begin; i < end; ++i) {
                auto point_bound = this->bound_distances(i);
                auto condition_bound = condition_bounds_.row(i);
                for (int64_t j = 0; j < this->stride; j += kLanes)
                    store(this->entries + i * this->stride + j,
                          multiply_add(lower_weight, condition_bound(j), point_bound(j)));
            }
        });
    }

    double weight = 0;

  private:
    double compute_condition_distance(int i, int j) const {
        return sum_terms<SquaredDistance>(conditions_.point(i), conditions_.point(j), conditions_.dimension);
    }

    double compute_uncached_cost(int i, int j) const final {
        return this->compute_distance(i, j) + weight * compute_condition_distance(i, j);
    }

    // A pair's ratio is the weight at which it costs as much as its row's diagonal. This returns the
    // rank-th largest ratio among the pairs of distinct conditions, and at least 0.
    double find_weight(int64_t rank, CancellationToken& token) const {
        const double estimate = estimate_ratio_below(rank);
        for (double threshold : {estimate, estimate / 16, 0.0}) {
            std::vector<double> ratios = find_ratios_above(threshold, token);
            if (int64_t(ratios.size()) >= rank) return select_largest(ratios, rank);
            if (threshold == 0) break;
        }
        return 0;
    }

    static double select_largest(std::vector<double>& values, int64_t rank) {
        std::nth_element(values.begin(), values.begin() + rank - 1, values.end(), std::greater<>());
        return values[rank - 1];
    }

    // A value that is very likely below the rank-th largest ratio, from one vector of pairs in each row.
    double estimate_ratio_below(int64_t rank) const {
        const int size = this->size, vector_count = size / kLanes;
        if (vector_count < 4) return 0;
        std::vector<double> ratios;
        for (int i = 0; i < size; ++i) {
            int j = (uint32_t(i) * 2654435761u >> 8) % vector_count * kLanes;
            F32 distances = condition_bounds_.row(i)(j);
            F32 sample = (float(diagonal_[i]) - this->bound_distances(i)(j)) / distances;
            for (unsigned bits = less_than_mask(F32{}, minimum(sample, distances)); bits; bits &= bits - 1)
                ratios.push_back(sample[__builtin_ctz(bits)]);
        }
        const double expected_rank = double(rank) * kLanes / size;
        const int64_t safe_rank = expected_rank + 4 * std::sqrt(expected_rank) + 2;
        return safe_rank > int64_t(ratios.size()) ? 0 : std::min(select_largest(ratios, safe_rank), 1e30);
    }

    // The exact ratios above the threshold, in any order. The bounds rule out most of the other pairs.
    std::vector<double> find_ratios_above(double threshold, CancellationToken& token) const {
        const F32 lower_threshold = splat(threshold * (1 - 2.0 * kMachineEpsilon<float>));
        std::vector<double> ratios;
        std::mutex mutex;
        parallel_for(this->size, compute_grain_size(this->size), [&](int64_t begin, int64_t end) {
            std::vector<double> found;
            std::vector<int> candidates(this->stride);
            for (int i = begin; i < end && !token.is_cancelled(); ++i) {
                auto point_bound = this->bound_distances(i);
                auto condition_bound = condition_bounds_.row(i);
                const F32 limit = splat(diagonal_[i] * (1 + 2.0 * kMachineEpsilon<float>));
                int count = 0;
                for (int64_t j = 0; j < this->size; j += kLanes)
                    for (unsigned bits = less_than_mask(
                             multiply_add(lower_threshold, condition_bound(j), point_bound(j)), limit);
                         bits; bits &= bits - 1)
                        candidates[count++] = j + __builtin_ctz(bits);
                for (int k = 0; k < count && candidates[k] < this->size; ++k) {
                    double distance = compute_condition_distance(i, candidates[k]);
                    if (distance == 0) continue;
                    double ratio = (diagonal_[i] - this->compute_distance(i, candidates[k])) / distance;
                    if (ratio > threshold) found.push_back(ratio);
                }
            }
            std::lock_guard lock(mutex);
            ratios.insert(ratios.end(), found.begin(), found.end());
        });
        token.throw_if_cancelled();
        return ratios;
    }

    const PointCloud<double>& conditions_;
    const DistanceBounds<ConditionProducts> condition_bounds_;
    std::vector<double> diagonal_;
};

}  // namespace ISA::assignment
