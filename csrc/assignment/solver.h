// The solver: auction rounds with epsilon scaling, until augmenting paths can finish cheaply.
#pragma once

#include "augmenting_paths.h"

namespace ISA::assignment {

// The median cost change of swapping the columns of two rows.
template <class T>
double estimate_cost_contrast(const CostSource<T>& costs) {
    int size = costs.size;
    return estimate_median(size, [&](int i) {
        int k = (i + 1 + size / 3) % size, j = (i * 7 + 3) % size, l = (j + 1 + size / 3) % size;
        return std::abs(costs.compute_exact_cost(i, j) - costs.compute_exact_cost(i, l) -
                        costs.compute_exact_cost(k, j) + costs.compute_exact_cost(k, l));
    });
}

// The state that is passed from one attempt to the next.
struct Solution {
    Solution(int size, double cost_range)
        : price(size, 0), cost_range(cost_range), initial_epsilon(cost_range / 32) {}

    std::vector<int> column_of;
    std::vector<double> price;
    double cost_range;  // Roughly the largest relevant cost difference.
    double initial_epsilon;
    bool is_optimal = false;
};

// In double, this always reaches the optimum. In float, it stops if the precision is insufficient, and leaves
// prices that warm-start a solve in double.
template <class T>
void solve(const CostSource<T>& costs, Solution& solution, CancellationToken& token) {
    constexpr bool kIsDouble = std::is_same_v<T, double>;
    const double size = costs.size, min_epsilon = std::numeric_limits<T>::min() / kMachineEpsilon<T>;
    // The margin of tied rows never grows, so below this epsilon the augmenting paths are attempted
    // regardless.
    const double tie_epsilon = 1e-5 * std::min(estimate_cost_contrast(costs), solution.cost_range);
    Auction<T> auction(costs, solution.price, token);
    double epsilon = std::max(solution.initial_epsilon, min_epsilon),
           next_attempt_epsilon = kInfinity<double>, work_limit_factor = 1;
    for (bool is_last_round = false; !is_last_round; epsilon /= 5) {
        is_last_round = !auction.run_round(epsilon) ||
                        epsilon <= std::max<double>(auction.estimate_resolution(), min_epsilon);
        if (!is_last_round && (epsilon > next_attempt_epsilon ||
                               epsilon > std::max<double>(tie_epsilon, auction.estimate_margin() / 60)))
            continue;
        AugmentingPathSolver<T> path_solver(costs, auction, token);
        SolverStatus status =
            is_last_round && kIsDouble
                ? path_solver.solve(epsilon, kInfinity<double>, kInfinity<double>)
                : path_solver.solve(epsilon, work_limit_factor * (48 + size / 32), 16 * size * epsilon);
        if ((solution.is_optimal = status == SolverStatus::kOptimal)) {
            solution.column_of = std::move(path_solver.column_of);
            solution.price = std::move(path_solver.price);
            return;
        }
        is_last_round |= status == SolverStatus::kPrecisionTooLow && !kIsDouble;
        next_attempt_epsilon = epsilon / 10;
        work_limit_factor *= 4;  // Ties take the same work at any epsilon.
    }
    solution.column_of = auction.complete_assignment();
    solution.price.assign(&auction.price[0], &auction.price[costs.size]);
    solution.initial_epsilon = std::max(epsilon, 16 * kMachineEpsilon<T> * solution.cost_range);
}

// The mean excess of a row's assigned cost over its minimum cost, which bounds the possible improvement.
inline double compute_mean_excess(const CostSource<double>& costs, const Solution& solution) {
    Buffer<double> zero_price(pad_to_panel<double>(costs.size), kInfinity<double>);
    std::fill_n(&zero_price[0], costs.size, 0);
    CandidateList<double> candidates;
    double total = 0;
    for (int i = 0; i < costs.size; ++i)
        total += costs.compute_exact_cost(i, solution.column_of[i]) -
                 reduce_min<double>(costs.refresh_candidates(i, zero_price, candidates))[0];
    return total / costs.size;
}

// Whether the prices are so much larger than the assigned costs that their sums lose the costs to rounding.
template <class Cost>
bool prices_absorb_costs(const Solution& solution, Cost cost) {
    double prices = 0, costs = 0;
    for (size_t i = 0; i < solution.column_of.size(); ++i) {
        prices += std::abs(solution.price[i]);
        costs += std::abs(cost(i, solution.column_of[i]));
    }
    return prices > 1e5 * costs;
}

// Solves again from zero prices, with epsilon bounded by the possible improvement, so that prices stay small.
inline void refine(const CostSource<double>& costs, Solution& solution, CancellationToken& token) {
    for (double previous_excess = kInfinity<double>;;) {
        double excess = compute_mean_excess(costs, solution);
        if (excess == 0 || excess > previous_excess / 1000) return;
        solution = Solution(costs.size, previous_excess = excess);
        solve(costs, solution, token);
    }
}

}  // namespace ISA::assignment
