// Exact linear assignment: the declarations that the binding and the kernels share.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "../common/isa.h"

struct NonFiniteError {
    const char* argument;
};
struct CancelledError {};

// Cancels a long solve. Any thread may query it; the creating thread also calls poll_interrupt every 50 ms.
class CancellationToken {
  public:
    explicit CancellationToken(std::function<bool()> poll_interrupt)
        : poll_interrupt_(std::move(poll_interrupt)) {}

    void cancel() { is_cancelled_ = true; }

    bool is_cancelled() {
        if (!is_cancelled_ && is_calling_thread() &&
            Clock::now() - last_poll_ > std::chrono::milliseconds(50)) {
            if (poll_interrupt_()) cancel();
            last_poll_ = Clock::now();
        }
        return is_cancelled_;
    }

    void throw_if_cancelled() {
        if (is_cancelled()) throw CancelledError{};
    }

    bool is_calling_thread() const { return std::this_thread::get_id() == calling_thread_; }

  private:
    using Clock = std::chrono::steady_clock;
    std::function<bool()> poll_interrupt_;
    std::atomic<bool> is_cancelled_{false};
    std::thread::id calling_thread_ = std::this_thread::get_id();
    Clock::time_point last_poll_ = Clock::now();
};

// A dense row-major array of float or double.
struct MatrixView {
    const void* values;
    int64_t width;
    bool is_double;

    MatrixView slice_from_row(int64_t row) const {
        return {static_cast<const char*>(values) + row * width * (is_double ? 8 : 4), width, is_double};
    }

    template <class Visitor>
    auto visit(Visitor visitor) const {
        return is_double ? visitor(static_cast<const double*>(values))
                         : visitor(static_cast<const float*>(values));
    }
};

enum class GeometryKind { kEuclidean, kTorus, kSphere, kRotation };

// Two dense batches [size, point_count, point_width] of points on one manifold.
struct Factor {
    GeometryKind kind;
    double period;
    const void *noise, *data;
    bool is_double;
    const bool* mask;  // [size, point_count]: the points of each data sample that count. Null selects all.
    int64_t point_count, point_width;
};

// These write the assigned column of each row. The data are the rows, and have the element type of the noise.
DECLARE_PER_ISA(void assign_costs(MatrixView cost, int row_count, int64_t* columns, CancellationToken& token))
DECLARE_PER_ISA(void pair_points(MatrixView noise, MatrixView data, int row_count, int64_t* columns,
                                 CancellationToken& token))
// The conditions are double, or of width 0. It returns false, with no result, if a point may be invalid or
// the costs are out of its range.
DECLARE_PER_ISA(bool pair_factors(const std::vector<Factor>& factors, MatrixView conditions, int row_count,
                                  int64_t eligible_count, int64_t* columns, CancellationToken& token))
