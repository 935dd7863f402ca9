// A compiled loop for the commonest body: a linear combination of dense fp32 fields, as in x_t, its velocity
// and a solver's stage. In the cache, the interpreter's dispatch would add half to its time. The loop
// performs the same operations in the same order, so its results have the same bits.
#pragma once

#include "interpreter.h"

namespace ISA {

// Executes `config.body` on a tile whose rows have at least kLanes elements. The body is a load or a product,
// an fma for each further term, and a store. `body` holds the operands of those instructions.
template <int TermCount>
void execute_terms(const KernelConfig& config, const BoundInstruction* body, int64_t row_count,
                   int64_t column_count) {
    const F32 one = splat(1);
    const float *fields[TermCount], *coefficients[TermCount];
    int64_t coefficient_strides[TermCount];
    bool has_row_coefficient = false;
    for (int term = 0; term < TermCount; ++term) {
        auto [opcode, x_slot, c_slot] = config.body[term];
        bool is_per_row = config.slots[c_slot].access_mode == AccessMode::per_row;
        fields[term] = static_cast<const float*>(body[term].x.base);
        coefficients[term] = static_cast<const float*>(opcode == Opcode::load ? &one : body[term].c.base);
        coefficient_strides[term] = is_per_row ? kLineSize : 0;
        has_row_coefficient |= is_per_row;
    }
    if (!has_row_coefficient) column_count *= std::exchange(row_count, 1);
    float* output = static_cast<float*>(body[TermCount].x.base);
    for (int64_t row = 0; row < row_count; ++row) {
        F32 factors[TermCount];
        for (int term = 0; term < TermCount; ++term)
            factors[term] = load<F32>(coefficients[term] + row * coefficient_strides[term]);
        auto combine = [&](int64_t i) {
            F32 sum = factors[0] * load<F32>(fields[0] + i);
            for (int term = 1; term < TermCount; ++term)
                sum = fma(factors[term], load<F32>(fields[term] + i), sum);
            return sum;
        };
        // The last vector overlaps the previous one. It is computed first, since the output may be an input.
        int64_t start = row * column_count, last_start = start + column_count - kLanes;
        F32 last = combine(last_start);
#pragma GCC unroll 4
        for (int64_t i = start; i < last_start; i += kLanes) store(output + i, combine(i));
        store(output + last_start, last);
    }
}

inline void execute_linear_combination(const KernelConfig& config, const BoundInstruction* body,
                                       int64_t row_count, int64_t column_count) {
    static constexpr decltype(&execute_terms<1>) kLoops[] = {execute_terms<1>, execute_terms<2>,
                                                             execute_terms<3>, execute_terms<4>};
    kLoops[config.body.size() - 2](config, body, row_count, column_count);
}

}  // namespace ISA
