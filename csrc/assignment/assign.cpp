// The entry points: assignment from a cost matrix, from two point clouds, and from the factors of a product.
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
    Solution solution(rows.size, estimate_product_range(rows, columns));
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

// Solves GeodesicCosts or ConditionalCosts. If float prunes too little, it computes every exact cost.
template <class Costs>
bool solve_distances(const Costs& costs, int64_t* index, CancellationToken& token) {
    const int size = costs.size;
    Solution solution(size, costs.cost_range);
    solve(costs, solution, token);
    std::copy(solution.column_of.begin(), solution.column_of.end(), index);
    if (!solution.is_optimal ||
        prices_absorb_costs(solution, [&](int i, int j) { return costs.compute_exact_cost(i, j); })) {
        Buffer<double> exact_costs(int64_t(size) * size);
        parallel_for(size, compute_grain_size(size * costs.exact_cost_work), [&](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end && !token.is_cancelled(); ++i)
                for (int j = 0; j < size; ++j) exact_costs[i * size + j] = costs.compute_exact_cost(i, j);
        });
        token.throw_if_cancelled();
        assign_matrix<double>(exact_costs, size, index, token);
    }
    double total = 0;
    for (int i = 0; i < size && costs.resolution; ++i) total += costs.compute_exact_cost(i, index[i]);
    return total >= size * costs.resolution;
}

template <class Distances, class... Arguments>
bool pair_with_conditions(const PointCloud<double>& conditions, int64_t eligible_count, int64_t* index,
                          CancellationToken& token, Arguments&... arguments) {
    auto solve_with = [&](const auto& products) {
        ConditionalCosts<Distances, std::decay_t<decltype(products)>> costs(conditions, products,
                                                                            arguments..., token);
        if (!is_in_float_range(std::sqrt(costs.cost_range))) return false;
        costs.add_conditions(eligible_count, token);
        return costs.weight * std::max(1.0, conditions.max_norm * conditions.max_norm) < 1e30 &&
               solve_distances(costs, index, token);
    };
    if (!is_in_float_range(conditions.max_norm)) return false;
    if (conditions.dimension <= 4) return solve_with(OnDemandCosts<float, 4>(conditions, conditions));
    return solve_with(PointCostMatrix<float, double, NegativeProduct>(conditions, conditions, token));
}

bool pair_product(const std::vector<Factor>& factors, const PointCloud<double>& conditions,
                  int64_t eligible_count, int64_t* index, CancellationToken& token) {
    const int size = conditions.size;
    const Factor& first = factors[0];
    if (factors.size() == 1 && first.kind == GeometryKind::kEuclidean && !first.mask) {
        const int64_t dimension = first.point_count * first.point_width;
        return MatrixView{first.noise, dimension, first.is_double}.visit([&](auto* noise) {
            using Input = std::decay_t<decltype(*noise)>;
            const auto data = static_cast<const Input*>(first.data);
            if (conditions.max_norm == 0)
                return pair_point_clouds(noise, data, size, dimension, index, token), true;
            const PointCloud<Input> rows(data, size, dimension), columns(noise, size, dimension);
            return is_in_float_range(rows.max_norm) && is_in_float_range(columns.max_norm) &&
                   pair_with_conditions<PointDistances<Input>>(conditions, eligible_count, index, token, rows,
                                                               columns);
        });
    }
    for (const Factor& factor : factors)
        if (factor.kind == GeometryKind::kEuclidean && factor.is_double) return false;
    if (conditions.max_norm > 0)
        return pair_with_conditions<GeodesicCosts>(conditions, eligible_count, index, token, factors, size);
    const GeodesicCosts costs(factors, size, token);
    return is_in_float_range(std::sqrt(costs.cost_range)) && solve_distances(costs, index, token);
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

bool pair_factors(const std::vector<Factor>& factors, MatrixView conditions, int count,
                  int64_t eligible_count, int64_t* columns, CancellationToken& token) {
    using namespace assignment;
    const Buffer<double> centered =
        PointCloud(static_cast<const double*>(conditions.values), count, conditions.width).make_centered();
    return pair_product(factors, {centered, count, conditions.width}, eligible_count, columns, token);
}

}  // namespace ISA
