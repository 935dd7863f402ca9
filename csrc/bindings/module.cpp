// The Python extension module. It takes addresses and sizes, and does not link against torch.
#include <pybind11/pybind11.h>

#include "../common/threads.h"

void bind_assign(pybind11::module_& module);
void bind_elementwise(pybind11::module_& module);

// A launcher is immutable and each thread has its own buffers, so no call needs the GIL for its own state.
PYBIND11_MODULE(_native, module, pybind11::mod_gil_not_used()) {
    bind_assign(module);
    bind_elementwise(module);
    module.def("set_thread_pool", [](uintptr_t address) {
        torch_parallel_for_address = reinterpret_cast<ParallelFor>(address);
    });
}
