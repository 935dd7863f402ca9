// What a worker needs to execute a kernel, as far as it does not depend on the arguments of a launch.
#pragma once

#include "interpreter.h"
#include "noise.h"
#include "staging.h"

namespace ISA {

// Noise is generated in batches of this many elements: few enough that memory prefetching overlaps with it.
constexpr int64_t kNoiseBatchSize = 512;
static_assert(kNoiseBatchSize % kChunkSize == 0 && kPhiloxGroupSize + 3 <= kChunkSize);

inline bool is_accessed_in_place(const Slot& slot) {
    return slot.access_mode == AccessMode::direct && slot.type <= SlotType::f16;
}

struct DecodedSlot {
    int64_t buffer_offset;  // In floats, from the start of the worker's memory.
    uint64_t position_mask;
    const int32_t* line_offsets;
};

struct DecodedInstruction {
    const void* handler;
    int x_slot, c_slot;
};

struct DecodedKernel {
    explicit DecodedKernel(const KernelConfig& kernel_config) : config(kernel_config) {
        for (const Slot& slot : config.slots) decode_slot(slot);
        decode_instructions(config.prologue, /*use_offset_tables=*/false);
        decode_instructions(config.body, /*use_offset_tables=*/true);
        can_recompute_elements =
            !config.outputs_may_alias && config.offset_tables.empty() && direct_noise_slots.empty();
    }

    const KernelConfig& config;
    std::vector<DecodedSlot> slots;
    std::vector<DecodedInstruction> instructions;  // The prologue and the body, each followed by kEndOfChunk.
    std::vector<int> strided_slots;                // Those whose values depend on the tile.
    std::vector<int> staged_output_slots;
    std::vector<int> direct_noise_slots;
    size_t memory_size = 0;  // In floats.
    bool has_per_row_prologue = false;
    bool can_recompute_elements;  // A chunk may start at any position, and so overlap the previous one.

  private:
    void decode_slot(const Slot& slot) {
        int index = slots.size();
        bool is_direct_noise = slot.type == SlotType::noise && slot.access_mode == AccessMode::direct;
        uint64_t position_mask = is_direct_noise                         ? kNoiseBatchSize - 1
                                 : slot.access_mode < AccessMode::direct ? 0
                                                                         : ~0ull;
        const int32_t* line_offsets =
            slot.table_index < 0 ? nullptr : config.offset_tables[slot.table_index].data();
        slots.push_back({int64_t(memory_size), position_mask, line_offsets});
        memory_size += slot.access_mode > AccessMode::direct ? kStagingBufferSize
                       : is_direct_noise                     ? kNoiseBatchSize + kChunkSize
                                                             : kChunkSize;
        if (!slot.strides.empty()) strided_slots.push_back(index);
        if (slot.access_mode == AccessMode::staged && slot.is_output) staged_output_slots.push_back(index);
        if (is_direct_noise) direct_noise_slots.push_back(index);
        has_per_row_prologue |= slot.type == SlotType::temporary && slot.access_mode == AccessMode::per_row;
    }

    void decode_instructions(const std::vector<Instruction>& source, bool use_offset_tables) {
        const void* const* handlers = execute_chunks(nullptr, 0, 0);
        auto get_mode = [&](const Slot& slot) {
            return use_offset_tables && slot.table_index >= 0 ? kIndexed : kLinear;
        };
        for (auto [opcode, x_slot, c_slot] : source) {
            const Slot &x = config.slots[x_slot], &c = config.slots[c_slot];
            AddressingMode c_mode = c.access_mode == AccessMode::uniform ? kUniform : get_mode(c);
            SlotType x_type = is_accessed_in_place(x) ? x.type : SlotType::f32;
            instructions.push_back(
                {handlers[get_handler_index(opcode, c_mode, x_type, get_mode(x))], x_slot, c_slot});
        }
        instructions.push_back({handlers[kEndOfChunk], 0, 0});
    }
};

}  // namespace ISA
