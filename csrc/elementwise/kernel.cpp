// Launches a kernel: checks its ranges, distributes its blocks over the threads, and finalizes its sums.
#include <atomic>

#include "../common/small_buffer.h"
#include "../common/threads.h"
#include "worker.h"

namespace ISA {
namespace {

// The minimum element count that is worth waking another thread for. It is divided among longer programs.
constexpr int64_t kGrainSize = 32768, kShortProgramLength = 24;

template <class T>
bool is_in_unit_interval(const T* values, const RangeCheck& check, size_t axis = 0) {
    int64_t size = check.sizes[axis], stride = check.strides[axis];
    int is_outside = 0;
    if (axis + 1 < check.sizes.size()) {
        for (int64_t i = 0; i < size; ++i)
            is_outside |= !is_in_unit_interval(values + i * stride, check, axis + 1);
    } else if (stride == 1 && size >= kLanes) {
        I32 is_inside = ~I32{};
        FOR_EACH_VECTOR (i, size) {
            is_inside &= (load_f32(values + i) >= 0.f) & (load_f32(values + i) <= 1.f);
        }
        for (int lane = 0; lane < kLanes; ++lane) is_outside |= !is_inside[lane];
    } else {
        for (int64_t i = 0; i < size; ++i) {
            float value = load_scalar(values + i * stride);
            is_outside |= !(value >= 0 && value <= 1);
        }
    }
    return !is_outside;
}

// Where the partial sums of one reduction are stored, in the array that all reductions share.
struct PartialsLayout {
    int64_t offset;
    int64_t count_per_block;  // Unused if the batch is innermost.
    int64_t count_per_output;
    int64_t output_stride, partial_stride;
};

// Adds the partial sums of each output, and divides the total by the divisor. A divisor of 0 gives 0.
void finalize_reduction(const Reduction& reduction, const PartialsLayout& layout, const double* partials,
                        const Argument* arguments, float* outputs) {
    auto store_quotients = [&](auto get_divisor) {
        auto store_quotient = [&](int64_t output, double total) {
            double divisor = get_divisor(output), quotient = total / divisor;
            outputs[output] = divisor != 0 ? quotient : 0;
        };
        if (layout.count_per_output == 1) {  // A separate loop, so that the compiler vectorizes it.
            for (int64_t output = 0; output < reduction.output_count; ++output)
                store_quotient(output, partials[output]);
            return;
        }
        for (int64_t output = 0; output < reduction.output_count;
             ++output, partials += layout.output_stride) {
            double total = 0;
            for (int64_t i = 0; i < layout.count_per_output; ++i)
                total += partials[i * layout.partial_stride];
            store_quotient(output, total);
        }
    };
    if (reduction.divisor_index < 0 || reduction.divisor_type == SlotType::number) {
        double divisor = reduction.divisor_index < 0 ? 1 : arguments[reduction.divisor_index].number;
        store_quotients([divisor](int64_t) { return divisor; });
    } else {
        visit_typed(reduction.divisor_type, arguments[reduction.divisor_index].address, [&](auto* divisors) {
            store_quotients(
                [&](int64_t output) { return load_scalar(divisors + output * reduction.divisor_stride); });
        });
    }
}

Worker& get_thread_worker() {
    thread_local Worker worker;
    return worker;
}

class InterpretedKernel final : public Kernel {
  public:
    explicit InterpretedKernel(KernelConfig config) : config_(std::move(config)), decoded_(config_) {
        int64_t block_size = 1;
        for (int axis = 0; axis < get_rank(); ++axis) {
            grid_shape_.push_back(ceil_div(config_.sizes[axis], config_.block_shape[axis]));
            block_count_ *= grid_shape_.back();
            block_size *= config_.block_shape[axis];
        }
        grain_size_ = ceil_div(kGrainSize,
                               block_size * std::max<int64_t>(config_.body.size() / kShortProgramLength, 1));
        for (const Reduction& reduction : config_.reductions) {
            int64_t per_block = reduction.segment_length ? block_size / reduction.segment_length : 1;
            int64_t count = config_.is_batch_innermost
                                ? block_count_ / grid_shape_.back() * config_.sizes.back()
                                : block_count_ * per_block;
            int64_t per_output = reduction.segment_length ? 1 : count / reduction.output_count;
            partials_layouts_.push_back(
                config_.is_batch_innermost
                    ? PartialsLayout{partial_count_, 0, per_output, 1, reduction.output_count}
                    : PartialsLayout{partial_count_, per_block, per_output, per_output, 1});
            partial_count_ += count;
        }
    }

    int launch(const Argument* arguments) const override {
        for (const RangeCheck& check : config_.range_checks) {
            auto is_valid = [&](auto* values) { return is_in_unit_interval(values, check); };
            if (!visit_typed(check.type, arguments[check.argument_index].address, is_valid))
                return check.argument_index + 1;
        }
        SmallBuffer<double, 256> partials(partial_count_);
        if (config_.is_batch_innermost) {
            execute_column_blocks(arguments, partials.data());
        } else {
            execute_tiles(arguments, partials.data());
        }
        for (size_t i = 0; i < config_.reductions.size(); ++i) {
            const Reduction& reduction = config_.reductions[i];
            char* outputs = arguments[config_.slots[reduction.slot_index].argument_index].address;
            finalize_reduction(reduction, partials_layouts_[i], partials.data() + partials_layouts_[i].offset,
                               arguments, reinterpret_cast<float*>(outputs));
        }
        return 0;
    }

  private:
    int get_rank() const { return config_.sizes.size(); }

    void compute_block_origin(int64_t block_index, int64_t* origin) const {
        for (int axis = get_rank() - 1; axis >= 0; --axis) {
            origin[axis] = block_index ? block_index % grid_shape_[axis] * config_.block_shape[axis] : 0;
            if (block_index) block_index /= grid_shape_[axis];
        }
    }

    // Each block is one tile, and each thread takes a contiguous range of them.
    void execute_tiles(const Argument* arguments, double* partials) const {
        parallel_for(block_count_, grain_size_, [&](int64_t begin, int64_t end) {
            Worker& worker = get_thread_worker();
            worker.bind(decoded_, arguments);
            int64_t origin[kMaxRank];
            compute_block_origin(begin, origin);
            for (int64_t block_index = begin; block_index < end; ++block_index) {
                worker.execute_tile(origin, config_.sizes.data());
                for (size_t i = 0; i < config_.reductions.size(); ++i) {
                    const PartialsLayout& layout = partials_layouts_[i];
                    worker.reduce_tile(config_.reductions[i],
                                       partials + layout.offset + block_index * layout.count_per_block);
                }
                for (int axis = get_rank() - 1; axis >= 0; --axis) {
                    if ((origin[axis] += config_.block_shape[axis]) < config_.sizes[axis]) break;
                    origin[axis] = 0;
                }
            }
        });
    }

    // Each block is the same segment of several samples. Blocks are few and unequal, so they are scheduled
    // dynamically. The partial sums have shape [segment, sample].
    void execute_column_blocks(const Argument* arguments, double* partials) const {
        std::atomic<int64_t> next_block_index{0};
        parallel_for(block_count_, grain_size_, [&](int64_t, int64_t) {
            Worker& worker = get_thread_worker();
            worker.bind(decoded_, arguments);
            int64_t origin[kMaxRank];
            for (int64_t block_index; (block_index = next_block_index++) < block_count_;) {
                compute_block_origin(block_index, origin);
                worker.execute_column_block(origin);
                int64_t position =
                    block_index / grid_shape_.back() * config_.sizes.back() + origin[get_rank() - 1];
                for (size_t i = 0; i < config_.reductions.size(); ++i)
                    worker.store_column_sums(i, partials + partials_layouts_[i].offset + position);
            }
        });
    }

    const KernelConfig config_;
    const DecodedKernel decoded_;
    std::vector<int64_t> grid_shape_;  // The block count along each axis.
    std::vector<PartialsLayout> partials_layouts_;
    int64_t block_count_ = 1, partial_count_ = 0;
    int64_t grain_size_;  // In blocks.
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(KernelConfig config) {
    return std::make_unique<InterpretedKernel>(std::move(config));
}

}  // namespace ISA
