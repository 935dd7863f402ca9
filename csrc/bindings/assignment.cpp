// Distributes independent assignment problems over threads, and translates their errors to Python exceptions.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <string>
#include <vector>

#include "../assignment/assign.h"
#include "../common/threads.h"

namespace py = pybind11;

namespace {

// Calls solve(problem, token) for each problem, without the GIL. Ctrl-C or the first error cancels them all.
template <class Solve>
void solve_all(int64_t count, Solve solve) {
    CancellationToken token([] {
        py::gil_scoped_acquire gil;
        return PyErr_CheckSignals() != 0;
    });
    std::exception_ptr error;
    std::atomic<bool> has_failed{false};
    std::atomic<int64_t> next_problem{0}, active_threads{0};
    {
        py::gil_scoped_release no_gil;
        parallel_for(count, 1, [&](int64_t, int64_t) {
            ++active_threads;
            try {
                for (int64_t problem; !token.is_cancelled() && (problem = next_problem++) < count;)
                    solve(problem, token);
            } catch (const CancelledError&) {
            } catch (...) {
                if (!has_failed.exchange(true)) error = std::current_exception();
                token.cancel();
            }
            --active_threads;
            // Only the calling thread receives signals, so it polls until the other threads finish.
            while (token.is_calling_thread() && active_threads && !token.is_cancelled())
                std::this_thread::yield();
        });
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    try {
        if (error) std::rethrow_exception(error);
    } catch (const NonFiniteError& non_finite) {
        throw py::value_error(std::string(non_finite.argument) +
                              " must be finite, but contains NaN or infinity");
    }
}

void assign(const std::string& isa, uintptr_t cost, bool is_double, int64_t batch, int size, uintptr_t out) {
    MatrixView matrices{reinterpret_cast<void*>(cost), size, is_double};
    auto kernel = PICK_FOR_ISA(isa, assign_costs);
    solve_all(batch, [&](int64_t problem, CancellationToken& token) {
        kernel(matrices.slice_from_row(problem * size), size,
               reinterpret_cast<int64_t*>(out) + problem * size, token);
    });
}

// Rows from offsets[k] up to offsets[k + 1] form one block, which is paired independently.
void pair_blocks(const std::string& isa, uintptr_t noise, uintptr_t data, bool is_double, int64_t width,
                 const std::vector<int64_t>& offsets, uintptr_t out) {
    MatrixView sources{reinterpret_cast<void*>(noise), width, is_double};
    MatrixView targets{reinterpret_cast<void*>(data), width, is_double};
    auto kernel = PICK_FOR_ISA(isa, pair_points);
    solve_all(int64_t(offsets.size()) - 1, [&](int64_t block, CancellationToken& token) {
        int64_t first = offsets[block], count = offsets[block + 1] - first;
        int64_t* index = reinterpret_cast<int64_t*>(out) + first;
        kernel(sources.slice_from_row(first), targets.slice_from_row(first), count, index, token);
        for (int64_t i = 0; i < count; ++i) index[i] += first;
    });
}

// Each tuple holds the members of a Factor.
using FactorTuple = std::tuple<int, double, uintptr_t, uintptr_t, bool, uintptr_t, int64_t, int64_t>;

bool pair_factor_block(const std::string& isa, const std::vector<FactorTuple>& tuples, int size,
                       uintptr_t conditions, int64_t condition_width, int64_t eligible_count, uintptr_t out) {
    std::vector<Factor> factors;
    for (auto [kind, period, noise, data, is_double, mask, point_count, point_width] : tuples)
        factors.push_back({GeometryKind(kind), period, reinterpret_cast<void*>(noise),
                           reinterpret_cast<void*>(data), is_double, reinterpret_cast<bool*>(mask),
                           point_count, point_width});
    auto kernel = PICK_FOR_ISA(isa, pair_factors);
    bool is_solved = false;
    solve_all(1, [&](int64_t, CancellationToken& token) {
        is_solved = kernel(factors, {reinterpret_cast<void*>(conditions), condition_width, true}, size,
                           eligible_count, reinterpret_cast<int64_t*>(out), token);
    });
    return is_solved;
}

}  // namespace

void bind_assign(py::module_& module) {
    module.def("assign", assign);
    module.def("pair_blocks", pair_blocks);
    module.def("pair_factors", pair_factor_block);
}
