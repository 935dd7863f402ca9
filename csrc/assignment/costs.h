// The solver's interface to the costs. The net cost, or value, of a column for a row is its cost plus its
// price, and lower is better.
#pragma once

#include "vectors.h"

namespace ISA::assignment {

// A row's best column in each SIMD lane. Prices only rise, so lower_bound stays below the values of all its
// other columns, and most queries need no scan of the row.
template <class T>
struct CandidateList {
    Vec<T> cost;
    int32_t column[kLaneCount<T>];
    T lower_bound;

    INLINE Vec<T> values(const T* price) const { return cost + gather(price, column, kLaneIndices<T>); }
};

// Scans read approximate costs in T, which never exceed the exact costs by more than their own rounding
// error.
template <class T>
struct CostSource {
    explicit CostSource(int size) : size(size) {}
    virtual ~CostSource() = default;

    // Rebuilds the row's candidate list, and returns the candidates' values.
    virtual Vec<T> refresh_candidates(int row, const T* price, CandidateList<T>& candidates) const = 0;
    // Writes the columns whose value is below limit, and returns their number.
    virtual int find_columns_below(int row, const T* price, T limit, int* columns) const = 0;
    // Dijkstra's relaxation: lowers each distance to the column's value plus offset, and records row as its
    // predecessor. Returns the nearest column.
    virtual int relax(int row, const T* price, T offset, T* distance, T* predecessor) const = 0;
    virtual double compute_exact_cost(int row, int column) const = 0;

    const int size;
    int64_t exact_cost_work = 1;  // Elements read per exact cost. Above 1, recent costs are cached.
};

// Implements the scans. Rows::row(i) returns a function from a column to the vector of costs that starts
// there.
template <class T, class Rows>
struct VectorizedCosts : CostSource<T> {
    using CostSource<T>::CostSource;
    using V = Vec<T>;
    using Index = decltype(V{} < V{});

    struct LaneMinima {
        V best = broadcast(kInfinity<T>), second = best, cost{};
        Index start{};

        INLINE void update(V new_cost, V value, Index new_start) {
            auto is_better = value < best;
            cost = is_better ? new_cost : cost;
            start = is_better ? new_start : start;
            second = minimum(second, maximum(best, value));
            best = minimum(best, value);
        }
    };

    V refresh_candidates(int row, const T* price, CandidateList<T>& candidates) const final {
        auto load_costs = static_cast<const Rows*>(this)->row(row);
        LaneMinima even, odd;
        Index start{}, lane;
        for (int k = 0; k < kLaneCount<T>; ++k) lane[k] = k;
        for (int64_t j = 0; j < this->size; j += 2 * kLaneCount<T>, start += 2 * kLaneCount<T>) {
            V first = load_costs(j), next = load_costs(j + kLaneCount<T>);
            even.update(first, first + load<V>(price + j), start);
            odd.update(next, next + load<V>(price + j + kLaneCount<T>), start);
        }
        even.update(odd.cost, odd.best, odd.start + kLaneCount<T>);
        candidates.cost = even.cost;
        store(candidates.column, __builtin_convertvector(even.start + lane, typename VectorTypes<T>::Ints));
        candidates.lower_bound = reduce_min<T>(minimum(even.second, odd.second))[0];
        return even.best;
    }

    int find_columns_below(int row, const T* price, T limit, int* columns) const final {
        auto load_costs = static_cast<const Rows*>(this)->row(row);
        int count = 0;
        for (int64_t j = 0; j < this->size; j += kLaneCount<T>)
            for (unsigned bits = less_than_mask(load_costs(j) + load<V>(price + j), broadcast(limit)); bits;
                 bits &= bits - 1)
                columns[count++] = j + __builtin_ctz(bits);
        return count;
    }

    int relax(int row, const T* price, T offset, T* distance, T* predecessor) const final {
        auto load_costs = static_cast<const Rows*>(this)->row(row);
        LaneMinima nearest;
        Index start{};
        for (int64_t j = 0; j < this->size; j += kLaneCount<T>, start += kLaneCount<T>) {
            V previous = load<V>(distance + j), candidate = load_costs(j) + load<V>(price + j) + offset;
            store(predecessor + j, candidate < previous ? broadcast(T(row)) : load<V>(predecessor + j));
            store(distance + j, previous = minimum(candidate, previous));
            nearest.update(V{}, previous, start);
        }
        int lane = __builtin_ctz(~less_than_mask(reduce_min<T>(nearest.best), nearest.best));
        return nearest.start[lane] + lane;
    }
};

// A stored cost matrix. Its entries are the exact costs unless a subclass overrides compute_exact_cost.
template <class T>
struct Matrix : VectorizedCosts<T, Matrix<T>> {
    explicit Matrix(int size)
        : VectorizedCosts<T, Matrix<T>>(size), stride(pad_to_panel<T>(size)), entries(size * stride) {}

    INLINE auto row(int i) const {
        return [source = entries + i * stride](int64_t j) { return load<Vec<T>>(source + j); };
    }
    double compute_exact_cost(int i, int j) const override { return entries[i * stride + j]; }

    const int64_t stride;
    Buffer<T> entries;
};

// In float, the entries are lower bounds, and the most recent exact cost in each lane of each row is cached.
template <class T>
class CachingMatrix : public Matrix<T> {
  public:
    explicit CachingMatrix(int size)
        : Matrix<T>(size), cache_(kIsApproximate ? size * kLaneCount<T> : 0, {-1, 0}) {}

    double compute_exact_cost(int i, int j) const final {
        if (!kIsApproximate) return Matrix<T>::compute_exact_cost(i, j);
        auto& [column, cost] = cache_[i * kLaneCount<T> + j % kLaneCount<T>];
        if (column != j) column = j, cost = compute_uncached_cost(i, j);
        return cost;
    }

  protected:
    static constexpr bool kIsApproximate = std::is_same_v<T, float>;
    virtual double compute_uncached_cost(int i, int j) const = 0;

  private:
    mutable std::vector<std::pair<int, double>> cache_;
};

}  // namespace ISA::assignment
