// Parallel loops on torch's intra-op thread pool, so that torch.set_num_threads applies to them.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);

// The address of torch_parallel_for. Null in a forked child, where the parent's pool would deadlock.
inline std::atomic<ParallelFor> torch_parallel_for_address = nullptr;

// Calls body(begin, end) on subranges of [0, count) of at least `grain_size` items.
// `body` may throw only std::bad_alloc.
template <class Body>
void parallel_for(int64_t count, int64_t grain_size, Body body) {
    ParallelFor torch_parallel_for = torch_parallel_for_address;
    if (!torch_parallel_for || count <= grain_size) return body(0, count);
    auto callback = [](int64_t begin, int64_t end, void* context) {
        (*static_cast<Body*>(context))(begin, end);
    };
    if (torch_parallel_for(0, count, grain_size, callback, &body)) throw std::bad_alloc();
}
