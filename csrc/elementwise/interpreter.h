// A threaded-code interpreter that executes a kernel's instructions chunk by chunk. Its accumulator is eight
// vector registers, which amortizes the dispatch cost, and it accesses tensors in place without temporaries.
#pragma once

#include <initializer_list>

#include "convert.h"
#include "elementary_functions.h"

namespace ISA {

constexpr int kRegisterCount = 8;
constexpr int kChunkSize = kRegisterCount * kLanes;

// The location of a slot's values for the current tile.
struct Operand {
    void* base;
    uint64_t position_mask;  // Applied to a position in the tile. It is 0 for a slot that holds one chunk.
    const int32_t* line_offsets;
};

enum AddressingMode { kLinear, kIndexed, kUniform };

// The address of vector i of the chunk at `position`.
template <class T, AddressingMode Mode>
INLINE T* get_vector_address(const Operand& operand, uint64_t position, int i) {
    T* base = static_cast<T*>(operand.base);
    position &= operand.position_mask;
    if (Mode == kUniform) return base;
    if (Mode == kLinear) return base + position + i * kLanes;
    return base + (operand.line_offsets + position / kLineSize)[i * kLanes / kLineSize] +
           i * kLanes % kLineSize;
}

// Operands are stored by value, because one more indirection per handler is measurably slower.
struct BoundInstruction {
    const void* handler;
    Operand x, c;
};

// clang-format off
#define FOR_EACH_INSTRUCTION(WITHOUT_C, WITH_C, OUT_OF_LINE)             \
    WITHOUT_C(load, acc = load_f32(x))                                   \
    WITHOUT_C(store, store_f32(x, acc))                                  \
    WITHOUT_C(add, acc = acc + load_f32(x))                              \
    WITHOUT_C(sub, acc = acc - load_f32(x))                              \
    WITHOUT_C(rsub, acc = load_f32(x) - acc)                             \
    WITHOUT_C(mul, acc = acc * load_f32(x))                              \
    WITHOUT_C(div, acc = load_f32(x) != 0.f ? acc / load_f32(x) : F32{}) \
    WITHOUT_C(min, acc = load_f32(x) < acc ? load_f32(x) : acc)          \
    WITHOUT_C(less, acc = acc < load_f32(x) ? splat(1) : F32{})          \
    WITHOUT_C(where, acc = load_f32(x) != 0.f ? acc : F32{})             \
    WITHOUT_C(hypot, acc = hypot(acc, load_f32(x)))                      \
    WITH_C(product, acc = load_f32(c) * load_f32(x))                     \
    WITH_C(fma, acc = fma(load_f32(c), load_f32(x), acc))                \
    WITH_C(scale_add, acc = fma(load_f32(c), acc, load_f32(x)))          \
    WITHOUT_C(abs, acc = abs(acc))                                       \
    WITHOUT_C(sqrt, acc = sqrt(acc))                                     \
    WITHOUT_C(round, acc = round(acc))                                   \
    OUT_OF_LINE(sin, shifted_sin<0>(acc))                                \
    OUT_OF_LINE(cos, shifted_sin<1>(acc))                                \
    OUT_OF_LINE(log1p, log1p(acc))                                       \
    OUT_OF_LINE(expm1, expm1(acc))                                       \
    OUT_OF_LINE(atan2, atan2(acc, x))                                    \
    OUT_OF_LINE(remainder, remainder(acc, x))

#define OPCODE(name, statement) Opcode::name,
constexpr bool is_in_opcode_order() {
    int index = 0;
    for (Opcode opcode : {FOR_EACH_INSTRUCTION(OPCODE, OPCODE, OPCODE)})
        if (int(opcode) != index++) return false;
    return true;
}
static_assert(is_in_opcode_order(), "FOR_EACH_INSTRUCTION must list the instructions in the order of Opcode");

// An instruction has a handler for each addressing mode of C, type of X and addressing mode of X, in the order
// of get_handler_index.
#define FOR_EACH_X_MODE(DO, T, ...) DO(T, kLinear, __VA_ARGS__) DO(T, kIndexed, __VA_ARGS__)
#define FOR_EACH_X(DO, ...)                    \
    FOR_EACH_X_MODE(DO, float, __VA_ARGS__)    \
    FOR_EACH_X_MODE(DO, BFloat16, __VA_ARGS__) \
    FOR_EACH_X_MODE(DO, Float16, __VA_ARGS__)
#define FOR_EACH_C_AND_X(DO, ...) \
    FOR_EACH_X(DO, kLinear, __VA_ARGS__) FOR_EACH_X(DO, kIndexed, __VA_ARGS__) FOR_EACH_X(DO, kUniform, __VA_ARGS__)

// The index of the handler that terminates a sequence of instructions.
constexpr int kEndOfChunk = 0;

constexpr int get_handler_index(Opcode opcode, AddressingMode c_mode, SlotType x_type, AddressingMode x_mode) {
    return 1 + ((int(opcode) * 3 + c_mode) * 3 + int(x_type)) * 2 + x_mode;
}

// Each handler ends in its own indirect jump, which the branch predictor handles far better than a shared one.
// It computes all addresses first; otherwise each store could alias the operands and force their reload.
#define HANDLER(T, XMode, CMode, name, statement)                                           \
    name##_##CMode##_##T##_##XMode : {                                                      \
        T* x_addresses[kRegisterCount];                                                     \
        float* c_addresses[kRegisterCount];                                                 \
        _Pragma("GCC unroll 8") for (int i = 0; i < kRegisterCount; ++i) {                  \
            x_addresses[i] = get_vector_address<T, XMode>(instruction->x, position, i);     \
            c_addresses[i] = get_vector_address<float, CMode>(instruction->c, position, i); \
        }                                                                                   \
        _Pragma("GCC unroll 8") for (int i = 0; i < kRegisterCount; ++i) {                  \
            [[maybe_unused]] T* x = x_addresses[i];                                         \
            [[maybe_unused]] const float* c = c_addresses[i];                               \
            F32& acc = registers[i];                                                        \
            statement;                                                                      \
        }                                                                                   \
        goto *(++instruction)->handler;                                                     \
    }
#define HANDLERS_WITHOUT_C(name, statement) FOR_EACH_X(HANDLER, kUniform, name, statement)
#define HANDLERS_WITH_C(name, statement) FOR_EACH_C_AND_X(HANDLER, name, statement)

// An elementary function runs out of line, on a copy of the accumulator. Inlined, its temporaries and library
// calls could make the compiler keep the accumulator in memory for every other instruction too.
#define NO_FUNCTION(name, statement)
#define CHUNK_FUNCTION(name, expression)                                                   \
    __attribute__((noinline)) static void apply_##name(F32* values, const F32* operands) { \
        for (int i = 0; i < kRegisterCount; ++i) {                                         \
            [[maybe_unused]] const F32 &acc = values[i], &x = operands[i];                 \
            values[i] = expression;                                                        \
        }                                                                                  \
    }
FOR_EACH_INSTRUCTION(NO_FUNCTION, NO_FUNCTION, CHUNK_FUNCTION)

// The X of a unary function is an arbitrary slot, which may be too short to read.
constexpr bool is_binary_function(Opcode opcode) {
    return opcode == Opcode::atan2 || opcode == Opcode::remainder;
}

#define CALLING_HANDLER(T, XMode, name)                                                            \
    name##_kUniform_##T##_##XMode : {                                                              \
        _Pragma("GCC unroll 8") for (int i = 0; i < kRegisterCount; ++i) {                         \
            values[i] = registers[i];                                                              \
            if constexpr (is_binary_function(Opcode::name))                                        \
                operands[i] = load_f32(get_vector_address<T, XMode>(instruction->x, position, i)); \
        }                                                                                          \
        apply_##name(values, operands);                                                            \
        _Pragma("GCC unroll 8") for (int i = 0; i < kRegisterCount; ++i) registers[i] = values[i]; \
        goto *(++instruction)->handler;                                                            \
    }
#define HANDLERS_OUT_OF_LINE(name, expression) FOR_EACH_X(CALLING_HANDLER, name)

#define LABEL(T, XMode, CMode, name) &&name##_##CMode##_##T##_##XMode,
#define LABEL_FOR_ANY_C(T, XMode, CMode, name) LABEL(T, XMode, kUniform, name)
#define LABELS_WITHOUT_C(name, statement) FOR_EACH_C_AND_X(LABEL_FOR_ANY_C, name)
#define LABELS_WITH_C(name, statement) FOR_EACH_C_AND_X(LABEL, name)

// Executes the instructions from `first` to the next kEndOfChunk on each chunk that starts in [position, end),
// and on at least one. Returns the handler table; if `first` is null, it does nothing else.
__attribute__((noinline))
static const void* const* execute_chunks(const BoundInstruction* first, int64_t position, int64_t end) {
    static const void* const handlers[] = {
        &&end_of_chunk, FOR_EACH_INSTRUCTION(LABELS_WITHOUT_C, LABELS_WITH_C, LABELS_WITHOUT_C)};
    if (!first) return handlers;
    F32 registers[kRegisterCount] = {}, values[kRegisterCount], operands[kRegisterCount];
    const BoundInstruction* instruction = first;
    goto *instruction->handler;
    FOR_EACH_INSTRUCTION(HANDLERS_WITHOUT_C, HANDLERS_WITH_C, HANDLERS_OUT_OF_LINE)
end_of_chunk:
    if ((position += kChunkSize) < end) goto *(instruction = first)->handler;
    return handlers;
}
// clang-format on

#undef OPCODE
#undef HANDLER
#undef LABEL

}  // namespace ISA
