// Bertsekas's auction algorithm. It only finds near-optimal prices quickly; exactness comes from the
// augmenting paths.
#pragma once

#include "assign.h"
#include "costs.h"

namespace ISA::assignment {

template <class T>
class Auction {
  public:
    Auction(const CostSource<T>& costs, const std::vector<double>& initial_price, CancellationToken& token)
        : price(pad_to_panel<T>(costs.size), kInfinity<T>),
          candidate_lists(costs.size, {Vec<T>{}, {}, -kInfinity<T>}),
          column_of(costs.size, -1),
          costs_(costs),
          token_(token),
          size_(costs.size),
          row_of_column_(size_, -1),
          queue_(size_),
          assigned_cost_(size_, 0),
          slack_(size_, 0),
          margin_(size_, 0) {
        std::copy_n(initial_price.begin(), size_, &price[0]);
    }

    // Assigns each row a column within epsilon of its best net cost. Returns false if the bid limit was
    // reached. The first round raises an epsilon that proves too small.
    bool run_round(double& epsilon) {
        bool is_first = ++round_count_ == 1;
        center_prices();
        if (!is_first && estimate_margin() < epsilon) remove_overbids();
        // The number of bids per row after which augmenting paths finish the round. Persistent ties make
        // bidding slow.
        int tied_count =
            std::count_if(margin_.begin(), margin_.end(), [&](T margin) { return margin < epsilon; });
        int work_limit_factor = round_count_ > 3 && tied_count > size_ / 3 ? 3 : 16;
        int queue_size = unassign_violators(epsilon);
        for (int64_t bids = 0, bids_at_last_raise = 0, bids_at_last_poll = 0; queue_size > 0;) {
            if (!is_first && bids > (work_limit_factor + 0.5 * queue_size) * size_) {
                augment(queue_[--queue_size], epsilon);
                continue;
            }
            bids += queue_size;
            queue_size = place_all_bids(queue_size, epsilon);
            if (bids > bids_at_last_poll + 4096) bids_at_last_poll = bids, token_.throw_if_cancelled();
            if (is_first && bids > bids_at_last_raise + 16 * size_) bids_at_last_raise = bids, epsilon *= 6;
            if (bids > int64_t(size_) * (256 + size_ / 16)) return false;
        }
        return true;
    }

    // The epsilon below which a typical row's bids are lost to rounding.
    T estimate_resolution() const {
        return 2 * kMachineEpsilon<T> * estimate_median(size_, [&](int i) { return get_magnitude(i); });
    }

    // The median gap between a row's best net cost and the lower bound of the columns outside its candidate
    // list.
    T estimate_margin() const {
        return estimate_median(size_, [&](int i) { return margin_[i]; });
    }

    // Returns the column of each row, with the free columns given to the unassigned rows in order.
    std::vector<int> complete_assignment() const {
        std::vector<int> columns = column_of;
        auto free_column = row_of_column_.begin();
        for (int& column : columns)
            if (column < 0)
                column = (free_column = std::find(free_column, row_of_column_.end(), -1))++ -
                         row_of_column_.begin();
        return columns;
    }

    Buffer<T> price;
    Buffer<CandidateList<T>> candidate_lists;
    std::vector<int> column_of;

  private:
    // A row's best column, its cost and net cost, and a lower bound on the net costs of its other columns.
    struct Choice {
        int column;
        T cost, best, second;
    };

    T get_magnitude(int row) const {
        return column_of[row] < 0 ? 0 : std::abs(assigned_cost_[row]) + std::abs(price[column_of[row]]);
    }

    // Early rounds with a large epsilon raise all prices, which would leave no precision for a small epsilon.
    void center_prices() {
        T shift = estimate_median(size_, [&](int j) { return price[j]; });
        for (int i = 0; i < size_; ++i) {
            price[i] -= shift;
            candidate_lists[i].lower_bound -= shift + 4 * kMachineEpsilon<T> * std::abs(shift);
        }
    }

    // Lowers each price by the slack of its row. Among near ties, this saves a long sequence of small bids.
    void remove_overbids() {
        for (int i = 0; i < size_; ++i)
            slack_[i] = assigned_cost_[i] + price[column_of[i]] - choose_column(i, 0).best;
        for (int i = 0; i < size_; ++i) {
            if (slack_[i] > 4 * kMachineEpsilon<T> * get_magnitude(i)) price[column_of[i]] -= slack_[i];
            candidate_lists[i].lower_bound = -kInfinity<T>;
        }
        for (int i = 0; i < size_; ++i)
            slack_[i] = assigned_cost_[i] + price[column_of[i]] - choose_column(i, 0).best;
    }

    // Queues the rows that are not known to be within epsilon of their best net cost, and returns their
    // number.
    int unassign_violators(T epsilon) {
        int queue_size = 0;
        for (int i = 0; i < size_; ++i) {
            if (column_of[i] >= 0) {
                if (slack_[i] <= epsilon + 4 * kMachineEpsilon<T> * get_magnitude(i)) continue;
                row_of_column_[std::exchange(column_of[i], -1)] = -1;
            }
            queue_[queue_size++] = i;
        }
        return queue_size;
    }

    // Places one bid for each queued row. A batch of rows chooses before any bids, so that their scans are
    // pipelined.
    int place_all_bids(int queue_size, T epsilon) {
        constexpr int kBatchSize = 6;
        int outbid_count = 0;
        for (int first = 0; first < queue_size; first += kBatchSize) {
            int count = std::min(kBatchSize, queue_size - first);
            Choice choices[kBatchSize];
            for (int k = 0; k < count; ++k) choices[k] = choose_column(queue_[first + k], epsilon);
            for (int k = 0; k < count; ++k) {
                int outbid_row = queue_[outbid_count] = place_bid(queue_[first + k], choices[k], epsilon);
                outbid_count += outbid_row >= 0;
            }
        }
        return outbid_count;
    }

    INLINE Choice choose_column(int row, T epsilon) {
        CandidateList<T>& candidates = candidate_lists[row];
        Vec<T> values, best;
        // A candidate list is usually stale once epsilon reaches the row's margin.
        bool is_list_valid = margin_[row] > epsilon;
        if (is_list_valid) {
            best = reduce_min<T>(values = candidates.values(price));
            is_list_valid = best[0] <= candidates.lower_bound;
        }
        if (!is_list_valid) {
            best = reduce_min<T>(values = costs_.refresh_candidates(row, price, candidates));
            margin_[row] = candidates.lower_bound - best[0];
        }
        unsigned best_lanes = ~less_than_mask(best, values) & ((1u << kLaneCount<T>)-1);
        int lane = __builtin_ctz(best_lanes);
        T second = std::min(candidates.lower_bound,
                            reduce_min<T>(best < values ? values : broadcast(candidates.lower_bound))[0]);
        return {candidates.column[lane], candidates.cost[lane], best[0],
                best_lanes & (best_lanes - 1) ? best[0] : second};
    }

    // Assigns the chosen column to the row and raises its price. Returns the row that was outbid, or -1.
    INLINE int place_bid(int row, Choice choice, T epsilon) {
        int column = choice.column;
        T gap = choice.second - (choice.cost + price[column]);
        if (gap < 0) {  // Another row of the batch has just bid for it.
            choice = choose_column(row, epsilon);
            column = choice.column, gap = choice.second - choice.best;
        }
        // The cap keeps an outlier from raising a price far beyond the range of the other rows.
        T increment = std::min(gap, 6 * epsilon) + epsilon;
        increment += kMachineEpsilon<T> * (std::abs(price[column]) + std::abs(choice.best));
        price[column] += increment;
        slack_[row] = increment - gap;
        assigned_cost_[row] = choice.cost;
        int outbid_row = std::exchange(row_of_column_[column], row);
        column_of[outbid_row < 0 ? row : outbid_row] = -1;
        column_of[row] = column;
        return outbid_row;
    }

    // Assigns one row by Dijkstra's algorithm. Its bids would raise a cluster of near ties by only epsilon at
    // a time.
    void augment(int root, T epsilon) {
        token_.throw_if_cancelled();
        const int width = pad_to_panel<T>(size_);
        Buffer<T> unvisited_price(width), distance(width, kInfinity<T>), predecessor(width, 0), offset(size_);
        std::copy_n(&price[0], width, &unvisited_price[0]);
        std::vector<std::pair<int, T>> visited;
        offset[root] = -choose_column(root, epsilon).best;
        T max_distance = 0;
        for (int row = root; row >= 0;) {
            int column = costs_.relax(row, unvisited_price, offset[row], distance, predecessor);
            visited.emplace_back(column, distance[column]);
            max_distance = std::max(max_distance, distance[column]);
            unvisited_price[column] = distance[column] = kInfinity<T>;
            if ((row = row_of_column_[column]) >= 0)
                offset[row] = max_distance + epsilon - (assigned_cost_[row] + price[column]);
        }
        for (auto [column, length] : visited) distance[column] = length;
        for (int column = visited.back().first; column >= 0;) {
            int row = row_of_column_[column] = predecessor[column];
            assigned_cost_[row] = distance[column] - offset[row] - price[column];
            std::swap(column, column_of[row]);
        }
        for (auto [column, length] : visited) {
            price[column] += max_distance - length;
            slack_[row_of_column_[column]] = epsilon;
        }
    }

    const CostSource<T>& costs_;
    CancellationToken& token_;
    const int size_;
    int round_count_ = 0;
    std::vector<int> row_of_column_, queue_;
    std::vector<T> assigned_cost_, slack_, margin_;
};

}  // namespace ISA::assignment
