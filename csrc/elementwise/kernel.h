// The description of an elementwise kernel: its iteration space, its operands and its instructions.
// fmkernels/backends/cpu/ builds it.
//
// The iteration space is partitioned at four levels:
//   block  the unit of work of a thread, and of a partial sum;
//   tile   up to kMaxTileSize elements of the last three axes, which fit the staging buffers;
//   chunk  the elements that one interpreted instruction processes (see interpreter.h);
//   line   kLineSize elements that are contiguous in memory.
// A block is a single tile unless `is_batch_innermost` is set.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "../common/isa.h"

constexpr int64_t kMaxTileSize = 8192;

// A strided operand is still accessed in place if its lines are contiguous, through a table of their offsets.
constexpr int kLineSize = 16;

// Axes of size 1 are dropped, and no tensor has 2^64 elements.
constexpr int kMaxRank = 66;

enum class SlotType { f32, bf16, f16, boolean, noise, number, constant, temporary };

enum class AccessMode {
    uniform,  // One value for the whole tile.
    scratch,  // A temporary of one chunk.
    direct,   // Accessed in place: the tile is contiguous in memory, or each of its lines is.
    per_row,  // One value per row, broadcast to a line of an fp32 buffer.
    staged,   // The tile is copied through an fp32 buffer.
    reduced,  // The tile is written to an fp32 buffer and then summed.
};

// The interpreter has one register, the accumulator `acc`. X is any slot, and C is an fp32 slot.
enum class Opcode {
    load,       // acc = X
    store,      // X = acc
    add,        // acc = acc + X
    sub,        // acc = acc - X
    rsub,       // acc = X - acc
    mul,        // acc = acc * X
    div,        // acc = X != 0 ? acc / X : 0
    min,        // acc = X < acc ? X : acc
    less,       // acc = acc < X
    where,      // acc = X ? acc : 0
    hypot,      // acc = sqrt(acc^2 + X^2)
    product,    // acc = C * X
    fma,        // acc = C * X + acc
    scale_add,  // acc = C * acc + X
    abs,        // acc = |acc|
    sqrt,       // acc = sqrt(acc)
    round,      // acc = the integer nearest to acc
    sin,        // acc = sin(acc)
    cos,        // acc = cos(acc)
    log1p,      // acc = log(1 + acc)
    expm1,      // acc = exp(acc) - 1
    atan2,      // acc = atan2(acc, X)
    remainder,  // acc = acc modulo X
};

struct Instruction {
    Opcode opcode;
    int x_slot, c_slot;
};

union Argument {
    char* address;
    double number;
};

// An input, an output, a constant or a temporary.
struct Slot {
    SlotType type;
    AccessMode access_mode;
    bool is_output;
    int argument_index;
    double constant;
    std::vector<int64_t> strides;  // In elements, one for each axis of the iteration space.
    int table_index;               // The offset table of its lines, or -1.
    // The slots from this one on that are staged together, because they are the adjacent components of one
    // tensor's vectors. It is 1 for a slot that is staged alone, and 0 for each later slot of a group.
    int group_size;
};

// A sum. Partial sums are combined in float64 in block order, so the result is independent of the thread
// count.
struct Reduction {
    int slot_index;
    int64_t output_count;    // 1, or the batch size.
    int64_t segment_length;  // The element count of a sample if a tile holds several samples; otherwise 0.
    int divisor_index;       // The argument that the sum is divided by, or -1.
    SlotType divisor_type;
    int64_t divisor_stride;
};

// An argument whose values must all be in [0, 1].
struct RangeCheck {
    int argument_index;
    SlotType type;
    std::vector<int64_t> sizes, strides;
};

// The offset of each line of a tile, in elements.
using OffsetTable = std::vector<int32_t>;

// Planes, rows and columns: the extents along the last three axes.
using TileShape = std::array<int64_t, 3>;

struct KernelConfig {
    std::vector<int64_t> sizes;  // At least three axes, outermost first.
    std::vector<int64_t> block_shape;
    TileShape tile_shape;
    bool is_batch_innermost;     // Each column is a sample, and is summed separately.
    bool has_overlapping_lines;  // No line crosses a row: the last line of a row overlaps the previous one.
    bool outputs_may_alias;      // An output may also be an input, so no element may be computed twice.
    bool is_linear_combination;  // The loop of linear_combination.h can execute the body.
    std::vector<OffsetTable> offset_tables;
    std::vector<Slot> slots;
    std::vector<Instruction> prologue;  // Executed once per tile, on the uniform and per_row slots.
    std::vector<Instruction> body;
    std::vector<Reduction> reductions;
    std::vector<RangeCheck> range_checks;
};

class Kernel {
  public:
    virtual ~Kernel() = default;

    // Returns 0, or 1 + the index of an argument that failed its range check, in which case nothing is
    // written.
    virtual int launch(const Argument* arguments) const = 0;
};

DECLARE_PER_ISA(std::unique_ptr<Kernel> make_kernel(KernelConfig config))
