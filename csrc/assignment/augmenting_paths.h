// Makes the auction's assignment exactly optimal, by shortest augmenting paths in double. Approximate costs
// only prune columns, so few exact costs are computed.
#pragma once

#include <functional>

#include "../common/threads.h"
#include "auction.h"

namespace ISA::assignment {

enum class SolverStatus { kOptimal, kPricesTooCoarse, kPrecisionTooLow };

template <class T>
class AugmentingPathSolver {
  public:
    AugmentingPathSolver(const CostSource<T>& costs, const Auction<T>& auction, CancellationToken& token)
        : column_of(auction.column_of),
          price(&auction.price[0], &auction.price[costs.size]),
          assigned_cost(costs.size),
          costs_(costs),
          token_(token),
          size_(costs.size),
          approximate_price_(pad_to_panel<T>(size_), kInfinity<T>),
          candidate_lists_(size_),
          row_of_column_(size_, -1),
          predecessor_(size_),
          matches_(size_),
          predecessor_cost_(size_),
          distance_(size_, kInfinity<double>) {
        for (int j = 0; j < size_; ++j) set_price(j, price[j]);
        std::copy_n(&auction.candidate_lists[0], size_, &candidate_lists_[0]);
    }

    // Runs until each row has its best column, which proves optimality. It stops early rather than compute
    // more than work_per_row exact costs for the average row, or raise a price by more than
    // max_price_increase.
    SolverStatus solve(double epsilon, double work_per_row, double max_price_increase) {
        budget_ = 8 * work_per_row;
        if (size_ > compute_grain_size(costs_.exact_cost_work)) prefetch_exact_costs();
        std::vector<double> best(size_);
        for (int i = 0; i < size_; ++i) {
            if (column_of[i] >= 0) assigned_cost[i] = costs_.compute_exact_cost(i, column_of[i]);
            best[i] = find_best_value(i);
            if ((budget_ += work_per_row / 3) < 0) return SolverStatus::kPrecisionTooLow;
        }
        // Removing the overbids satisfies most rows, and equalizes the prices of duplicates.
        for (int i = 0; i < size_; ++i)
            if (column_of[i] >= 0 && best[i] < get_assigned_value(i))
                set_price(column_of[i], best[i] - assigned_cost[i]);

        std::vector<std::pair<int, double>> unassigned;
        for (int i = 0; i < size_; ++i) {
            costs_.refresh_candidates(i, approximate_price_, candidate_lists_[i]);
            best[i] = find_best_value(i);
            if ((budget_ += work_per_row / 3) < 0) return SolverStatus::kPrecisionTooLow;
            if (column_of[i] < 0)
                unassigned.emplace_back(i, epsilon);
            else if (best[i] < get_assigned_value(i))
                unassigned.emplace_back(i, get_assigned_value(i) - best[i]);
            else
                row_of_column_[column_of[i]] = i;
        }
        budget_ = work_per_row * size_ / 8;
        for (auto [row, slack] : unassigned) {
            budget_ += work_per_row * size_ / unassigned.size();
            column_of[row] = -1;
            for (double radius = 2 * slack; !augment(row, best[row], radius); radius *= 4) {
                best[row] += radius;
                if (budget_ < 0 || radius > max_price_increase) return SolverStatus::kPricesTooCoarse;
            }
            if (budget_ < 0) return SolverStatus::kPricesTooCoarse;
        }
        return SolverStatus::kOptimal;
    }

    std::vector<int> column_of;
    std::vector<double> price, assigned_cost;

  private:
    // The search is serial, so the exact costs that it is certain to need are first cached in parallel.
    void prefetch_exact_costs() const {
        parallel_for(size_, compute_grain_size(costs_.exact_cost_work), [&](int64_t begin, int64_t end) {
            for (int i = begin; i < end; ++i) {
                if (column_of[i] < 0) continue;
                T assigned = costs_.compute_exact_cost(i, column_of[i]) + price[column_of[i]];
                for (unsigned bits =
                         less_than_mask(candidate_lists_[i].values(approximate_price_), broadcast(assigned));
                     bits; bits &= bits - 1)
                    costs_.compute_exact_cost(i, candidate_lists_[i].column[__builtin_ctz(bits)]);
            }
        });
    }

    double get_assigned_value(int row) const { return assigned_cost[row] + price[column_of[row]]; }

    // Values that are closer than this differ only by rounding, and count as tied.
    double get_tie_tolerance(double cost, int column) const {
        return 8 * kMachineEpsilon<double> * (std::abs(cost) + std::abs(price[column]));
    }

    // The relative error by which an approximate value or price may be too high.
    static constexpr double kMargin = std::is_same_v<T, double> ? 0 : 2 * kMachineEpsilon<T>;

    void set_price(int column, double value) {
        price[column] = value;
        approximate_price_[column] = T(value - kMargin * std::abs(value));
    }

    // Calls visit(column, exact cost), until it returns false, for a superset of the columns whose value for
    // row is below limit.
    template <class Visit>
    INLINE void for_each_column_below(int row, double limit, Visit visit) {
        if (++scan_count_ % 1024 == 0) token_.throw_if_cancelled();
        T approximate_limit =
            kMargin ? T(limit + kMargin * std::abs(limit) + std::numeric_limits<T>::min()) : limit;
        CandidateList<T>& candidates = candidate_lists_[row];
        int count = 0;
        if (approximate_limit <= candidates.lower_bound) {
            for (unsigned bits =
                     less_than_mask(candidates.values(approximate_price_), broadcast(approximate_limit));
                 bits; bits &= bits - 1)
                matches_[count++] = candidates.column[__builtin_ctz(bits)];
        } else {
            count = costs_.find_columns_below(row, approximate_price_, approximate_limit, matches_.data());
            budget_ -= size_ / (16.0 * kLaneCount<T>);
        }
        // Among many ties, an unassigned column ends a search at once.
        if (count > kLaneCount<T>)
            std::partition(&matches_[0], &matches_[0] + count, [&](int j) { return row_of_column_[j] < 0; });
        budget_ -= 1 + count / 16.0;
        for (int k = 0; k < count && visit(matches_[k], costs_.compute_exact_cost(row, matches_[k])); ++k)
            --budget_;
    }

    // Returns the row's minimum value, or that of its assigned column if the two are tied.
    double find_best_value(int row) {
        int assigned = column_of[row];
        double best = kInfinity<double>, limit = best;
        if (assigned >= 0)
            best = get_assigned_value(row), limit = best - get_tie_tolerance(assigned_cost[row], assigned);
        if (assigned < 0 || candidate_lists_[row].lower_bound < limit) {
            Vec<T> values = costs_.refresh_candidates(row, approximate_price_, candidate_lists_[row]);
            int best_column =
                candidate_lists_[row].column[__builtin_ctz(~less_than_mask(reduce_min<T>(values), values))];
            double cost = costs_.compute_exact_cost(row, best_column);
            if (cost + price[best_column] + get_tie_tolerance(cost, best_column) < limit)
                best = limit = cost + price[best_column];
        }
        for_each_column_below(row, limit, [&](int column, double cost) {
            double value = cost + price[column];
            if (value + get_tie_tolerance(cost, column) < limit) best = std::min(best, value);
            return true;
        });
        return best;
    }

    // Dijkstra's search from an unassigned row, whose values are at least min_value, for an unassigned column
    // within radius. Whether or not it succeeds, it raises the prices of the visited columns so that every
    // assigned column stays optimal for its row.
    bool augment(int root, double min_value, double radius) {
        int sink = -1;
        auto expand = [&](int row, double base, double path_length) {
            for_each_column_below(row, base + (radius - path_length), [&](int column, double cost) {
                double distance = path_length + std::max(cost + price[column] - base, 0.0);
                // Masking a column whose distance is final keeps k ties from taking k * k time.
                if (distance_[column] <= path_length + get_tie_tolerance(cost, column)) {
                    approximate_price_[column] = kInfinity<T>;
                    return true;
                }
                if (distance >= radius || distance >= distance_[column]) return true;
                if (distance_[column] == kInfinity<double>) reached_columns_.push_back(column);
                distance_[column] = distance, predecessor_[column] = row, predecessor_cost_[column] = cost;
                if (row_of_column_[column] < 0) {
                    sink = column;
                    radius = std::max(path_length, distance - get_tie_tolerance(cost, column));
                } else {
                    heap_.emplace_back(distance, column);
                    std::push_heap(heap_.begin(), heap_.end(), std::greater<>());
                }
                return radius > path_length;
            });
        };
        expand(root, min_value, 0);
        while (!heap_.empty() && heap_[0].first < radius) {
            auto [distance, column] = heap_[0];
            std::pop_heap(heap_.begin(), heap_.end(), std::greater<>());
            heap_.pop_back();
            if (distance == distance_[column])
                expand(row_of_column_[column], get_assigned_value(row_of_column_[column]), distance);
        }
        for (int column : reached_columns_) {
            set_price(column, price[column] + std::max(radius - distance_[column], 0.0));
            distance_[column] = kInfinity<double>;
        }
        reached_columns_.clear();
        heap_.clear();
        for (int column = sink; column >= 0;) {
            int row = row_of_column_[column] = predecessor_[column];
            assigned_cost[row] = predecessor_cost_[column];
            std::swap(column, column_of[row]);
        }
        return sink >= 0;
    }

    const CostSource<T>& costs_;
    CancellationToken& token_;
    const int size_;
    Buffer<T> approximate_price_;
    Buffer<CandidateList<T>> candidate_lists_;
    std::vector<int> row_of_column_, predecessor_, matches_, reached_columns_;
    std::vector<double> predecessor_cost_, distance_;
    std::vector<std::pair<double, int>> heap_;
    double budget_ = 0;
    int64_t scan_count_ = 0;
};

}  // namespace ISA::assignment
