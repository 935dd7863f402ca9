// The Python extension module. It takes addresses and sizes, and does not link against torch.
#include <pybind11/pybind11.h>

#include "../common/threads.h"

void bind_assign(pybind11::module_& module);
void bind_elementwise(pybind11::module_& module);

PYBIND11_MODULE(_native, module) {
    bind_assign(module);
    bind_elementwise(module);
    module.def("set_thread_pool", [](uintptr_t address) {
        torch_parallel_for_address = reinterpret_cast<ParallelFor>(address);
    });
}
