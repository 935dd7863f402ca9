// Executes tiles on one thread: stages the operands that cannot be accessed in place, calls the interpreter,
// and computes partial sums.
#pragma once

#include "decoding.h"
#include "linear_combination.h"
#include "reduction.h"
#include "staging.h"

namespace ISA {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The buffers of one thread. They persist between launches, so that a small launch allocates nothing.
class Worker {
  public:
    // Starts a launch.
    void bind(const DecodedKernel& kernel, const Argument* arguments) {
        kernel_ = &kernel, config_ = &kernel.config, arguments_ = arguments;
        size_t slot_count = kernel.slots.size();
        if (memory_.size() < kernel.memory_size + 16) memory_.resize(kernel.memory_size + 16);
        if (states_.size() < slot_count) states_.resize(slot_count), noise_generators_.resize(slot_count);
        if (instructions_.size() < kernel.instructions.size())
            instructions_.resize(kernel.instructions.size());
        float* aligned_memory =
            memory_.data() + (-reinterpret_cast<uintptr_t>(memory_.data()) % 64) / sizeof(float);
        for (size_t i = 0; i < slot_count; ++i) {
            const Slot& slot = config_->slots[i];
            auto [buffer_offset, position_mask, line_offsets] = kernel.slots[i];
            float* buffer = aligned_memory + buffer_offset;
            states_[i] = {{buffer, position_mask, line_offsets}, buffer, -1};
            if (slot.type == SlotType::constant) fill_chunk(buffer, slot.constant);
            if (slot.type == SlotType::number) fill_chunk(buffer, arguments[slot.argument_index].number);
            if (slot.type == SlotType::noise)
                noise_generators_[i].set_seed(load<uint64_t>(arguments[slot.argument_index].address));
        }
    }

    // Executes the tile that starts at `origin`, clipped to `limit`. Both have an index for each axis.
    void execute_tile(const int64_t* origin, const int64_t* limit) {
        size_t rank = config_->sizes.size();
        bool has_same_shape = true;
        for (size_t i = 0; i < 3; ++i) {
            int64_t extent = std::min(config_->tile_shape[i], limit[rank - 3 + i] - origin[rank - 3 + i]);
            has_same_shape &= std::exchange(shape_[i], extent) == extent;
        }
        for (int index : kernel_->strided_slots) {
            const Slot& slot = config_->slots[index];
            SlotState& state = states_[index];
            int64_t offset = 0;
            for (size_t axis = 0; axis < rank; ++axis) offset += origin[axis] * slot.strides[axis];
            // A broadcast input may still be in its buffer from the previous tile.
            if (std::exchange(state.offset, offset) == offset && has_same_shape) continue;
            if (is_accessed_in_place(slot)) {
                state.operand.base = get_tile_address(index);
            } else if (slot.access_mode == AccessMode::uniform) {
                auto load_first = [](auto* values) { return load_scalar(values); };
                fill_chunk(state.buffer, visit_typed(slot.type, get_tile_address(index), load_first));
            } else if (slot.access_mode == AccessMode::per_row) {
                stage_tile<kGather>(index, kLineSize);
            } else if (slot.access_mode == AccessMode::staged && !slot.is_output) {
                stage_tile<kGather>(index, shape_[2]);
            }
        }
        bind_instructions();
        if (!config_->prologue.empty())
            execute_chunks(instructions_.data(), 0,
                           kernel_->has_per_row_prologue ? get_row_count() * kLineSize : 1);

        if (config_->is_linear_combination && shape_[2] >= kLanes) {
            execute_linear_combination(*config_, get_body(), get_row_count(), shape_[2]);
        } else {
            interpret_tile();
        }
        for (int index : kernel_->staged_output_slots) stage_tile<kScatter>(index, shape_[2]);
    }

    // Stores the sum of the last tile, or of each of its segments.
    void reduce_tile(const Reduction& reduction, double* partials) const {
        int64_t count = get_row_count() * shape_[2];
        sum_segments(partials, states_[reduction.slot_index].buffer, count,
                     reduction.segment_length ? reduction.segment_length : count);
    }

    // Executes the tiles of a block whose columns are samples, and accumulates each reduction by column.
    void execute_column_block(const int64_t* block_origin) {
        int last_axis = config_->sizes.size() - 1;
        const std::vector<Reduction>& reductions = config_->reductions;
        int64_t origin[kMaxRank], limit[kMaxRank], row_count = 1;
        for (int axis = 0; axis <= last_axis; ++axis) {
            origin[axis] = block_origin[axis];
            limit[axis] = std::min(origin[axis] + config_->block_shape[axis], config_->sizes[axis]);
            if (axis < last_axis) row_count *= limit[axis] - origin[axis];
        }
        if (column_accumulators_.size() < reductions.size()) column_accumulators_.resize(reductions.size());
        for (size_t i = 0; i < reductions.size(); ++i)
            column_accumulators_[i].reset(row_count, limit[last_axis] - origin[last_axis]);
        for (; row_count; row_count -= get_row_count()) {
            for (size_t i = 0; i < reductions.size(); ++i)
                states_[reductions[i].slot_index].operand.base = column_accumulators_[i].get_write_address();
            execute_tile(origin, limit);
            for (size_t i = 0; i < reductions.size(); ++i)
                column_accumulators_[i].append_rows(get_row_count());
            for (int axis = last_axis - 1; axis >= 0; --axis) {
                int tile_axis = axis - last_axis + 2;
                if ((origin[axis] += tile_axis < 0 ? 1 : config_->tile_shape[tile_axis]) < limit[axis]) break;
                origin[axis] = block_origin[axis];
            }
        }
    }

    void store_column_sums(size_t reduction_index, double* partials) {
        column_accumulators_[reduction_index].store_sums(partials);
    }

  private:
    struct SlotState {
        Operand operand;
        float* buffer;
        int64_t offset;  // Of the current tile in the slot's tensor, in elements.
    };

    // Stands in for a slot's memory during a partial chunk.
    struct PaddedChunk {
        float values[kChunkSize];
        Operand original;
    };

    static void fill_chunk(float* buffer, float value) {
        for (int i = 0; i < kChunkSize; i += kLanes) store(buffer + i, splat(value));
    }

    int64_t get_row_count() const { return shape_[0] * shape_[1]; }

    char* get_tile_address(int slot_index) const {
        const Slot& slot = config_->slots[slot_index];
        return arguments_[slot.argument_index].address +
               states_[slot_index].offset * get_item_size(slot.type);
    }

    template <Direction D>
    void stage_tile(int slot_index, int64_t column_count) {
        const Slot& slot = config_->slots[slot_index];
        const SlotState& state = states_[slot_index];
        if (slot.group_size == 0) return;
        if (slot.group_size > 1) {
            return visit_typed(slot.type, get_tile_address(slot_index), [&](auto* tensor) {
                copy_components<D>(state.buffer, tensor, get_row_count() * column_count, slot.group_size);
            });
        }
        const int64_t* strides = &slot.strides.back() - 2;
        PlaneLayout layout = {shape_[1], column_count, strides[1], strides[2]};
        for (int64_t plane = 0; plane < shape_[0]; ++plane) {
            float* buffer = state.buffer + plane * layout.row_count * column_count;
            if (slot.type != SlotType::noise) {
                visit_typed(slot.type, get_tile_address(slot_index), [&](auto* tensor) {
                    copy_plane<D>(buffer, tensor + plane * strides[0], layout);
                });
                continue;
            }
            for (int64_t row = 0; row < layout.row_count; ++row) {
                int64_t first_index = state.offset + plane * strides[0] + row * strides[1];
                noise_generators_[slot_index].generate(buffer + row * column_count, first_index,
                                                       column_count);
            }
        }
    }

    void bind_instructions() {
        BoundInstruction* bound = instructions_.data();
        const SlotState* states = states_.data();
        for (auto [handler, x_slot, c_slot] : kernel_->instructions)
            *bound++ = {handler, states[x_slot].operand, states[c_slot].operand};
    }

    const BoundInstruction* get_body() const { return &instructions_[config_->prologue.size() + 1]; }

    void interpret_tile() {
        int64_t row_length =
            config_->has_overlapping_lines ? ceil_div(shape_[2], kLineSize) * kLineSize : shape_[2];
        int64_t length = get_row_count() * row_length, aligned_length = length / kChunkSize * kChunkSize;
        execute_body(0, aligned_length);
        if (aligned_length < length && aligned_length && kernel_->can_recompute_elements) {
            execute_body(length - kChunkSize, length);
        } else if (aligned_length < length) {
            execute_partial_chunk(aligned_length, length);
        }
    }

    void execute_body(int64_t begin, int64_t end) {
        int64_t batch_size = kernel_->direct_noise_slots.empty() ? end - begin : kNoiseBatchSize;
        for (int64_t position = begin; position < end; position += batch_size) {
            int64_t count = std::min(batch_size, end - position);
            for (int index : kernel_->direct_noise_slots) {
                const SlotState& state = states_[index];
                noise_generators_[index].generate(state.buffer + position % kNoiseBatchSize,
                                                  state.offset + position, count);
            }
            execute_chunks(get_body(), position, position + count);
        }
    }

    // The interpreter accesses whole chunks, so operands that could overrun are copied through padded
    // buffers.
    void execute_partial_chunk(int64_t begin, int64_t end) {
        static constexpr int32_t kContiguousLineOffsets[] = {0, 16, 32, 48, 64, 80, 96, 112};
        static_assert(kLineSize == 16 && kChunkSize <= 128);
        size_t slot_count = config_->slots.size();
        if (padded_chunks_.size() < slot_count) padded_chunks_.resize(slot_count);
        auto needs_padding = [](const Slot& slot) {
            return is_accessed_in_place(slot) || slot.table_index >= 0;
        };
        auto copy_chunk = [&](const Slot& slot, PaddedChunk& chunk) {
            int64_t item_size = is_accessed_in_place(slot) ? get_item_size(slot.type) : sizeof(float);
            int64_t step = slot.table_index < 0 ? kChunkSize : kLineSize;
            for (int64_t position = begin; position < end; position += step) {
                int64_t offset =
                    slot.table_index < 0 ? position : chunk.original.line_offsets[position / kLineSize];
                char* padded = reinterpret_cast<char*>(chunk.values) + (position - begin) * item_size;
                char* original = static_cast<char*>(chunk.original.base) + offset * item_size;
                std::memcpy(slot.is_output ? original : padded, slot.is_output ? padded : original,
                            std::min(step, end - position) * item_size);
            }
        };
        for (size_t i = 0; i < slot_count; ++i) {
            const Slot& slot = config_->slots[i];
            if (!needs_padding(slot)) continue;
            PaddedChunk& chunk = padded_chunks_[i];
            chunk.original = std::exchange(states_[i].operand, {chunk.values, 0, kContiguousLineOffsets});
            if (slot.is_output) continue;
            fill_chunk(chunk.values, 0);
            copy_chunk(slot, chunk);
        }
        bind_instructions();
        execute_body(begin, end);
        for (size_t i = 0; i < slot_count; ++i) {
            const Slot& slot = config_->slots[i];
            if (!needs_padding(slot)) continue;
            if (slot.is_output) copy_chunk(slot, padded_chunks_[i]);
            states_[i].operand = padded_chunks_[i].original;
        }
    }

    const DecodedKernel* kernel_;
    const KernelConfig* config_;
    const Argument* arguments_;
    TileShape shape_ = {};  // Of the current tile.
    std::vector<float> memory_;
    std::vector<BoundInstruction> instructions_;
    std::vector<ColumnAccumulator> column_accumulators_;  // One for each reduction.
    // One for each slot.
    std::vector<SlotState> states_;
    std::vector<NormalGenerator> noise_generators_;
    std::vector<PaddedChunk> padded_chunks_;
};

}  // namespace ISA
