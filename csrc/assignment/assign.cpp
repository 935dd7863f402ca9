// The entry points: assignment from a cost matrix or from two point clouds, and geodesic cost matrices.
#include <numeric>

#include "conditional_costs.h"
#include "duplicates.h"
#include "geodesic_costs.h"
#include "point_costs.h"
#include "solver.h"

namespace ISA::assignment {
namespace {

bool is_in_float_range(double magnitude) { return magnitude > 1e-15 && magnitude < 1e15; }

template <class Input>
double find_max_magnitude(const Input* values, int64_t count, const char* argument) {
    // Comparing bit patterns preserves the order of magnitudes, puts NaN last, and vectorizes.
    using Bits = std::conditional_t<sizeof(Input) == 4, int32_t, int64_t>;
    Bits max_bits = 0, magnitude_mask = std::numeric_limits<Bits>::max();
    for (int64_t k = 0; k < count; ++k)
        max_bits = std::max<Bits>(max_bits, load<Bits>(values + k) & magnitude_mask);
    double max_magnitude = load<Input>(&max_bits);
    if (!std::isfinite(max_magnitude)) throw NonFiniteError{argument};
    return max_magnitude;
}

// Returns a copy whose largest magnitude is about 2^exponent. Scaling by a power of two is exact.
template <class Input>
std::vector<double> rescale_copy(const Input* values, int64_t count, double max_magnitude, int exponent) {
    std::vector<double> copy(count);
    int shift = max_magnitude ? exponent - std::ilogb(max_magnitude) : 0;
    for (int64_t k = 0; k < count; ++k) copy[k] = std::ldexp(double(values[k]), shift);
    return copy;
}

template <class T, class Input>
struct UserCostMatrix : Matrix<T> {
    UserCostMatrix(const Input* original, int size) : Matrix<T>(size), original(original) {
        parallel_for(size, compute_grain_size(size), [&](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i) {
                T* row = this->entries + i * this->stride;
                std::fill(std::copy_n(original + i * size, size, row), row + this->stride, T(0));
            }
        });
    }
    double compute_exact_cost(int i, int j) const final { return original[int64_t(i) * this->size + j]; }

    const Input* original;
};

template <class Input>
void assign_matrix(const Input* cost, int size, int64_t* columns, CancellationToken& token) {
    int64_t count = int64_t(size) * size;
    double max_magnitude = find_max_magnitude(cost, count, "cost");
    std::iota(columns, columns + size, 0);
    if (size < 2 || max_magnitude == 0) return;
    if (max_magnitude > 1e290 || max_magnitude < 1e-200)
        return assign_matrix(rescale_copy(cost, count, max_magnitude, 900).data(), size, columns, token);

    Solution solution(size, max_magnitude);
    if (is_in_float_range(std::sqrt(max_magnitude)))
        solve(UserCostMatrix<float, Input>(cost, size), solution, token);
    auto is_absorbed = [&] {
        return prices_absorb_costs(solution, [&](int64_t i, int j) { return cost[i * size + j]; });
    };
    if (!solution.is_optimal || is_absorbed()) {
        UserCostMatrix<double, Input> costs(cost, size);
        if (!solution.is_optimal && !is_absorbed()) solve(costs, solution, token);
        if (!solution.is_optimal || is_absorbed()) refine(costs, solution, token);
    }
    std::copy_n(solution.column_of.begin(), size, columns);
}

template <class Input>
struct PointCloudPair {
    PointCloud<Input> rows, columns;
};

template <class T, class Input>
void solve_products(const PointCloud<Input>& rows, const PointCloud<Input>& columns, Solution& solution,
                    CancellationToken& token) {
    if (rows.dimension == 2)
        solve(OnDemandCosts<T, 2>(rows, columns), solution, token);
    else if (rows.dimension <= 4)
        solve(OnDemandCosts<T, 4>(rows, columns), solution, token);
    else
        solve(PointCostMatrix<T, Input, NegativeProduct>(rows, columns, token), solution, token);
}

// Whether many assigned distances are below the resolution of the inner products. That happens when both
// point clouds share tight clusters that are far apart.
template <class Original, class Input>
bool has_cancellation(const PointCloudPair<Original>& original, const PointCloudPair<Input>& centered,
                      const std::vector<int>& column_of) {
    const int size = column_of.size();
    auto norm_product = [&](int i) { return centered.rows.norm[i] * centered.columns.norm[column_of[i]]; };
    double distance_deficit = 0;  // Positive until the total distance far exceeds the rounding error.
    for (int i = 0; i < size; ++i) distance_deficit += 1e-8 * norm_product(i);
    int unresolved_count = 0;
    for (int i = 0; i < size; ++i) {
        double distance = 0, resolution = 1e-11 * norm_product(i);
        for (int64_t k = 0; k < original.rows.dimension && distance < std::max(resolution, distance_deficit);
             ++k) {
            double difference = double(original.rows.point(i)[k]) - original.columns.point(column_of[i])[k];
            distance += difference * difference;
        }
        distance_deficit -= distance;
        unresolved_count += distance > 0 && distance < resolution;
    }
    return distance_deficit > 0 || unresolved_count > size / 4;
}

// Tries the cheapest costs first: products in float, products in double, and then squared distances.
template <class Original, class Input>
void pair_centered(const PointCloudPair<Original>& original, const PointCloudPair<Input>& centered,
                   int64_t* index, CancellationToken& token) {
    const auto& [rows, columns] = centered;
    if (rows.max_norm == 0 || columns.max_norm == 0) return;
    Solution solution(rows.size,
                      rows.max_norm * columns.max_norm / std::sqrt(std::max(1.0, rows.dimension / 16.0)));
    auto is_unresolved = [&] { return has_cancellation(original, centered, solution.column_of); };

    solution.column_of = pair_duplicates(rows, columns);
    solution.is_optimal = !solution.column_of.empty();
    if (!solution.is_optimal && is_in_float_range(rows.max_norm) && is_in_float_range(columns.max_norm))
        solve_products<float>(rows, columns, solution, token);
    if (!solution.is_optimal && !is_unresolved()) solve_products<double>(rows, columns, solution, token);
    if (is_unresolved())
        refine(PointCostMatrix<double, Original, SquaredDistance>(original.rows, original.columns, token),
               solution, token);
    std::copy(solution.column_of.begin(), solution.column_of.end(), index);
}

template <class Input>
void pair_by_sorting(const Input* noise, const Input* data, int size, int64_t* index) {
    auto argsort = [size](const Input* values) {
        std::vector<std::pair<Input, int>> order(size);
        for (int i = 0; i < size; ++i) order[i] = {values[i], i};
        std::sort(order.begin(), order.end());
        return order;
    };
    auto sources = argsort(noise), targets = argsort(data);
    for (int k = 0; k < size; ++k) index[targets[k].second] = sources[k].second;
}

template <class Input>
void pair_point_clouds(const Input* noise, const Input* data, int size, int64_t dimension, int64_t* index,
                       CancellationToken& token) {
    std::iota(index, index + size, 0);
    if (size == 0 || dimension == 0) return;
    const PointCloudPair<Input> original{{data, size, dimension}, {noise, size, dimension}};
    const auto& [rows, columns] = original;
    for (auto* cloud : {&columns, &rows}) {
        if (cloud->max_norm > 1e-100 && cloud->max_norm < 1e140) continue;
        const char* argument = cloud == &rows ? "data" : "noise";
        double max_magnitude = find_max_magnitude(cloud->points, size * dimension, argument);
        if constexpr (std::is_same_v<Input, double>)
            if (max_magnitude > 1e130 || (max_magnitude > 0 && max_magnitude < 1e-80)) {
                auto copy = rescale_copy(cloud->points, size * dimension, max_magnitude, 400);
                return cloud == &rows ? pair_point_clouds(noise, copy.data(), size, dimension, index, token)
                                      : pair_point_clouds(copy.data(), data, size, dimension, index, token);
            }
    }
    if (dimension == 1) return pair_by_sorting(noise, data, size, index);
    // Centering preserves the optimal pairing and reduces cancellation. In high dimensions, where the copy is
    // expensive, it is done only for off-center point clouds.
    if (dimension > 16 && !rows.is_off_center() && !columns.is_off_center())
        return pair_centered(original, original, index, token);
    Buffer<double> targets = rows.make_centered(), sources = columns.make_centered();
    pair_centered(original, PointCloudPair<double>{{targets, size, dimension}, {sources, size, dimension}},
                  index, token);
}

template <class Input>
bool pair_with_conditions(const Input* noise, const Input* data, int size, int64_t dimension,
                          const PointCloud<double>& uncentered_conditions, int64_t eligible_count,
                          int64_t* index, CancellationToken& token) {
    const Buffer<double> centered = uncentered_conditions.make_centered();
    const PointCloud<double> conditions(centered, size, uncentered_conditions.dimension);
    if (conditions.max_norm == 0) return pair_point_clouds(noise, data, size, dimension, index, token), true;
    const PointCloud<Input> rows(data, size, dimension), columns(noise, size, dimension);
    for (double norm : {rows.max_norm, columns.max_norm, conditions.max_norm})
        if (!is_in_float_range(norm)) return false;

    auto solve_with = [&](const auto& condition_products) {
        const ConditionalCosts costs(rows, columns, conditions, condition_products, eligible_count, token);
        if (costs.weight * std::max(1.0, conditions.max_norm * conditions.max_norm) > 1e30) return false;
        Solution solution(size,
                          2 * rows.max_norm * columns.max_norm / std::sqrt(std::max(1.0, dimension / 16.0)));
        solve(costs, solution, token);
        std::copy(solution.column_of.begin(), solution.column_of.end(), index);
        return solution.is_optimal &&
               !prices_absorb_costs(solution, [&](int i, int j) { return costs.compute_exact_cost(i, j); });
    };
    if (conditions.dimension <= 4) return solve_with(OnDemandCosts<float, 4>(conditions, conditions));
    return solve_with(PointCostMatrix<float, double, NegativeProduct>(conditions, conditions, token));
}

}  // namespace
}  // namespace ISA::assignment

namespace ISA {

void assign_costs(MatrixView cost, int count, int64_t* columns, CancellationToken& token) {
    cost.visit([&](auto* values) { assignment::assign_matrix(values, count, columns, token); });
}

void pair_points(MatrixView noise, MatrixView data, int count, int64_t* columns, CancellationToken& token) {
    noise.visit([&](auto* sources) {
        auto targets = static_cast<decltype(sources)>(data.values);
        assignment::pair_point_clouds(sources, targets, count, noise.width, columns, token);
    });
}

bool pair_conditional_points(MatrixView noise, MatrixView data, MatrixView conditions, int count,
                             int64_t eligible_count, int64_t* columns, CancellationToken& token) {
    const assignment::PointCloud cloud(static_cast<const double*>(conditions.values), count,
                                       conditions.width);
    return noise.visit([&](auto* sources) {
        auto targets = static_cast<decltype(sources)>(data.values);
        return assignment::pair_with_conditions(sources, targets, count, noise.width, cloud, eligible_count,
                                                columns, token);
    });
}

void compute_geodesic_costs(const GeodesicProblem& problem, double* costs, CancellationToken& token) {
    using namespace assignment;
    if (problem.kind == GeometryKind::kTorus)
        fill_costs(TorusGeometry{problem.period}, problem, costs, token);
    else if (problem.kind == GeometryKind::kSphere)
        fill_costs(SphereGeometry{int(problem.point_width)}, problem, costs, token);
    else
        fill_costs(RotationGeometry{problem.point_width == 9}, problem, costs, token);
}

}  // namespace ISA
