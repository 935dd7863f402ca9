// Costs between two point clouds. The negative inner product gives the same pairing as the squared distance
// for any translation and scale, and an outlier affects only its own row or column. In float, each cost is
// lowered by a bound on its rounding error, which is proportional to the product of the two norms.
#pragma once

#include "assign.h"
#include "costs.h"
#include "point_cloud.h"

namespace ISA::assignment {

template <class T>
constexpr double compute_error_bound(int64_t rounding_count) {
    return std::is_same_v<T, float> ? (rounding_count + 4) * 0.51 * kMachineEpsilon<T> : 0;
}

// In low dimensions, computing a cost is faster than loading it, so no matrix is stored.
template <class T, int kDimensions>
struct OnDemandCosts : VectorizedCosts<T, OnDemandCosts<T, kDimensions>> {
    static constexpr int kTerms = kDimensions + std::is_same_v<T, float>;

    template <class Input>
    OnDemandCosts(const PointCloud<Input>& rows, const PointCloud<Input>& columns)
        : VectorizedCosts<T, OnDemandCosts>(rows.size),
          stride(pad_to_panel<T>(rows.size)),
          row_terms(rows.size * kTerms),
          column_terms(stride * kTerms, 0),
          row_points(rows.size),
          column_points(rows.size) {
        for (int i = 0; i < rows.size; ++i) {
            for (int k = 0; k < kDimensions; ++k) {
                row_terms[i * kTerms + k] = row_points[i][k] = k < rows.dimension ? -rows.point(i)[k] : 0;
                column_terms[k * stride + i] = column_points[i][k] =
                    k < rows.dimension ? columns.point(i)[k] : 0;
            }
            if (kTerms == kDimensions) continue;
            row_terms[i * kTerms + kDimensions] = -compute_error_bound<T>(kTerms) * rows.norm[i];
            column_terms[kDimensions * stride + i] = columns.norm[i];
        }
    }

    INLINE auto row(int i) const {
        std::array<T, kTerms> x;
        std::copy_n(&row_terms[i * kTerms], kTerms, x.begin());
        return [x, y = &column_terms[0], stride = stride](int64_t j) {
            Vec<T> cost = x[0] * load<Vec<T>>(y + j);
            for (int k = 1; k < kTerms; ++k)
                cost = multiply_add(broadcast(x[k]), load<Vec<T>>(y + k * stride + j), cost);
            return cost;
        };
    }

    double compute_exact_cost(int i, int j) const final {
        double cost = row_points[i][0] * column_points[j][0];
        for (int k = 1; k < kDimensions; ++k)
            cost =
                multiply_add(broadcast(row_points[i][k]), broadcast(column_points[j][k]), broadcast(cost))[0];
        return cost;
    }

    const int64_t stride;
    Buffer<T> row_terms, column_terms;
    std::vector<std::array<double, kDimensions>> row_points, column_points;
};

// The matrix of sums of Term over the coordinates, tiled like a matmul.
template <class T, class Input, class Term>
class PointCostMatrix : public CachingMatrix<T> {
  public:
    PointCostMatrix(const PointCloud<Input>& rows, const PointCloud<Input>& columns, CancellationToken& token)
        : CachingMatrix<T>(rows.size), rows_(rows), columns_(columns), dimension_(rows.dimension) {
        constexpr bool kConverts = !std::is_same_v<T, Input>;
        Buffer<T> converted(kConverts ? rows.size * dimension_ : 0);
        const T* x = converted;
        if constexpr (kConverts)
            parallel_for(rows.size, compute_grain_size(dimension_), [&](int64_t begin, int64_t end) {
                std::copy(rows.point(begin), rows.point(end), converted + begin * dimension_);
            });
        else
            x = rows.points;
        this->exact_cost_work = this->kIsApproximate ? dimension_ : 1;
        parallel_for(
            this->stride / kPanelWidth<T>, compute_grain_size(rows.size * dimension_),
            [&](int64_t begin, int64_t end) {
                int64_t max_depth = (std::min<int64_t>(kTileDepth, dimension_) + kLanesPerVector - 1) /
                                    kLanesPerVector * kLanesPerVector;
                Buffer<T> memory(std::min<int64_t>(kPanelsPerGroup, end - begin) * max_depth *
                                 kPanelWidth<T>);
                for (int64_t first = begin; first < end; first += kPanelsPerGroup) {
                    int64_t last = std::min(end, first + kPanelsPerGroup);
                    auto panel = [&](int64_t p) {
                        return reinterpret_cast<Panel>(&memory[0]) + (p - first) * max_depth;
                    };
                    for (int64_t k = 0; k < dimension_ && !token.is_cancelled(); k += kTileDepth) {
                        int depth = std::min<int64_t>(kTileDepth, dimension_ - k);
                        for (int64_t p = first; p < last; ++p)
                            pack_panel(p * kPanelWidth<T>, k, depth, panel(p));
                        for (int i = 0; i < rows.size; i += i + kTileRows <= rows.size ? kTileRows : 1)
                            for (int64_t p = first; p < last; ++p) {
                                if (i + kTileRows <= rows.size)
                                    compute_tile<kTileRows>(i, p * kPanelWidth<T>, k, depth, x, panel(p));
                                else
                                    compute_tile<1>(i, p * kPanelWidth<T>, k, depth, x, panel(p));
                            }
                    }
                }
            });
        token.throw_if_cancelled();
    }

  protected:
    double compute_uncached_cost(int i, int j) const override {
        return -dot(rows_.point(i), columns_.point(j), dimension_);
    }

    const PointCloud<Input>&rows_, &columns_;
    const int64_t dimension_;

  private:
    static constexpr int kLanesPerVector = kLaneCount<T>, kVectors = kPanelWidth<T> / kLanesPerVector,
                         kTileRows = 6, kTileDepth = 512;
    // The number of panels that fit in the L2 cache together, and so share one load of each row.
    static constexpr int kPanelsPerGroup = (256 << 10) / (kTileDepth * kPanelWidth<T> * sizeof(T));
    using Panel = Vec<T> (*)[kVectors];

    // Packs coordinates k to k + depth of the columns that start at j, with one column in each SIMD lane.
    void pack_panel(int64_t j, int64_t k, int depth, Panel panel) const {
        for (int part = 0; part < kVectors; ++part, j += kLanesPerVector)
            for (int offset = 0; offset < depth; offset += kLanesPerVector) {
                Vec<T> block[kLanesPerVector];
                for (int lane = 0; lane < kLanesPerVector; ++lane) {
                    const Input* source =
                        columns_.point(std::min<int64_t>(j + lane, this->size - 1)) + k + offset;
                    Input tail[kLanesPerVector] = {};
                    if (depth - offset < kLanesPerVector)
                        source =
                            std::copy_backward(source, source + (depth - offset), tail + (depth - offset));
                    block[lane] = load_as<T>(source);
                }
                transpose<T>(block);
                for (int lane = 0; lane < kLanesPerVector; ++lane) panel[offset + lane][part] = block[lane];
            }
    }

    template <int kHeight>
    void compute_tile(int i, int64_t j, int64_t k, int depth, const T* points, Panel panel) {
        Vec<T> sums[kHeight][kVectors] = {};
        const T* x = points + i * dimension_ + k;
#pragma GCC unroll 4
        for (int offset = 0; offset < depth; ++offset)
#pragma GCC unroll 8
            for (int r = 0; r < kHeight; ++r)
#pragma GCC unroll 8
                for (int part = 0; part < kVectors; ++part)
                    sums[r][part] =
                        Term::add(broadcast(x[r * dimension_ + offset]), panel[offset][part], sums[r][part]);
        double bound = compute_error_bound<T>(depth + dimension_ / kTileDepth + 1);
        T* destination = this->entries + i * this->stride + j;
#pragma GCC unroll 8
        for (int part = 0; part < kVectors; ++part) {
            Vec<T> norms = load_as<T>(&columns_.norm[j + part * kLanesPerVector]);
#pragma GCC unroll 8
            for (int r = 0; r < kHeight; ++r) {
                T* entry = destination + r * this->stride + part * kLanesPerVector;
                Vec<T> previous = k ? load<Vec<T>>(entry) : T(-bound * rows_.norm[i + r]) * norms;
                store(entry, previous + T(Term::kSign) * sums[r][part]);
            }
        }
    }
};

}  // namespace ISA::assignment
