// Python bindings that build an elementwise kernel once and launch it many times.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <optional>

#include "../common/small_buffer.h"
#include "../elementwise/kernel.h"

namespace py = pybind11;

namespace {

// Page faults on a large, newly allocated output cost more than the arithmetic. Huge pages avoid most of
// them.
void advise_huge_pages([[maybe_unused]] char* address, [[maybe_unused]] int64_t byte_count) {
#if defined(MADV_HUGEPAGE)
    if (byte_count < 4 << 20) return;
    int64_t padding = -reinterpret_cast<uintptr_t>(address) % 4096;
    madvise(address + padding, byte_count - padding, MADV_HUGEPAGE);
#endif
}

uintptr_t call_integer_method(PyObject* object, PyObject* method_name) {
    auto result = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(object, method_name));
    size_t value = result ? PyLong_AsSize_t(result.ptr()) : size_t(-1);
    if (value == size_t(-1)) throw py::error_already_set();
    return value;
}

char* get_data_pointer(PyObject* tensor) {
    static PyObject* data_ptr = PyUnicode_InternFromString("data_ptr");
    static PyObject* storage_offset = PyUnicode_InternFromString("storage_offset");
    uintptr_t pointer = call_integer_method(tensor, data_ptr);
    // The data pointer of a view of freed storage is just its byte offset. Valid pointers are rarely that
    // low.
    if (pointer >> 40 == 0 && PyObject_HasAttr(tensor, storage_offset) &&
        pointer <= 4 * call_integer_method(tensor, storage_offset) &&
        call_integer_method(py::handle(tensor).attr("untyped_storage")().ptr(), data_ptr) == 0)
        throw py::value_error("a tensor has elements but no storage: was its storage freed?");
    return reinterpret_cast<char*>(pointer);
}

double convert_to_double(PyObject* number) {
    double value = PyFloat_AsDouble(number);
    if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
    return value;
}

// How to unpack one item of the list that a launcher is called with.
struct Parameter {
    int position;
    bool is_number;
    int64_t byte_offset;      // Of a component, from the start of its tensor.
    int64_t allocated_bytes;  // 0 unless it is an output that was allocated for this launch.
};

struct Launcher {
    std::unique_ptr<Kernel> kernel;
    Py_ssize_t argument_count;
    std::vector<Parameter> parameters;  // Only those that the kernel uses.
    bool release_gil;

    int launch(PyObject* values) const {
        if (!PyList_Check(values) || PyList_GET_SIZE(values) != argument_count)
            throw py::value_error("the kernel expects a list of " + std::to_string(argument_count) +
                                  " arguments");
        SmallBuffer<Argument, 32> buffer(argument_count);
        Argument* arguments = buffer.data();
        for (auto [position, is_number, byte_offset, allocated_bytes] : parameters) {
            PyObject* value = PyList_GET_ITEM(values, position);
            if (is_number) {
                arguments[position].number = convert_to_double(value);
            } else {
                arguments[position].address = get_data_pointer(value) + byte_offset;
                advise_huge_pages(arguments[position].address, allocated_bytes);
            }
        }
        std::optional<py::gil_scoped_release> released_gil;
        if (release_gil) released_gil.emplace();
        return kernel->launch(arguments);
    }
};

// A plain CPython function, because pybind11's dispatcher costs as much as a kernel on a tiny tensor.
PyObject* call_launcher(PyObject* capsule, PyObject* values) {
    try {
        return PyLong_FromLong(
            static_cast<Launcher*>(PyCapsule_GetPointer(capsule, nullptr))->launch(values));
    } catch (py::error_already_set& error) {
        error.restore();
    } catch (const py::builtin_exception& error) {
        error.set_error();
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    }
    return nullptr;
}

py::object make_launcher(KernelConfig config, const std::string& isa, Py_ssize_t argument_count,
                         std::vector<Parameter> parameters, bool release_gil) {
    static PyMethodDef definition = {"launch", call_launcher, METH_O, nullptr};
    auto kernel = PICK_FOR_ISA(isa, make_kernel)(std::move(config));
    py::capsule owner(new Launcher{std::move(kernel), argument_count, std::move(parameters), release_gil},
                      [](void* launcher) { delete static_cast<Launcher*>(launcher); });
    auto function = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, owner.ptr()));
    if (!function) throw py::error_already_set();
    return function;
}

}  // namespace

void bind_elementwise(py::module_& module) {
    using namespace py::literals;
    using Integers = std::vector<int64_t>;
    using Instructions = std::vector<Instruction>;

    module.attr("MAX_TILE_SIZE") = kMaxTileSize;
    module.attr("LINE_SIZE") = kLineSize;
    // clang-format off
#define VALUE(Enum, name) .value(#name, Enum::name)
    py::enum_<SlotType>(module, "SlotType")
        VALUE(SlotType, f32) VALUE(SlotType, bf16) VALUE(SlotType, f16) VALUE(SlotType, boolean)
        VALUE(SlotType, noise) VALUE(SlotType, number) VALUE(SlotType, constant) VALUE(SlotType, temporary);
    py::enum_<AccessMode>(module, "AccessMode")
        VALUE(AccessMode, uniform) VALUE(AccessMode, scratch) VALUE(AccessMode, direct)
        VALUE(AccessMode, per_row) VALUE(AccessMode, staged) VALUE(AccessMode, reduced);
    py::enum_<Opcode>(module, "Opcode")
        VALUE(Opcode, load) VALUE(Opcode, store) VALUE(Opcode, add) VALUE(Opcode, sub) VALUE(Opcode, rsub)
        VALUE(Opcode, mul) VALUE(Opcode, div) VALUE(Opcode, min) VALUE(Opcode, less) VALUE(Opcode, where)
        VALUE(Opcode, product) VALUE(Opcode, fma) VALUE(Opcode, scale_add) VALUE(Opcode, abs)
        VALUE(Opcode, sqrt) VALUE(Opcode, hypot) VALUE(Opcode, round) VALUE(Opcode, sin) VALUE(Opcode, cos)
        VALUE(Opcode, log1p) VALUE(Opcode, expm1) VALUE(Opcode, atan2) VALUE(Opcode, remainder);
#undef VALUE
    // clang-format on

    py::class_<Instruction>(module, "Instruction").def(py::init<Opcode, int, int>());
    py::class_<Slot>(module, "Slot")
        .def(py::init<SlotType, AccessMode, bool, int, double, Integers, int, int>(), "type"_a,
             "access_mode"_a, "is_output"_a = false, "argument_index"_a = -1, "constant"_a = 0,
             "strides"_a = Integers(), "table_index"_a = -1, "group_size"_a = 1);
    py::class_<Reduction>(module, "Reduction")
        .def(py::init<int, int64_t, int64_t, int, SlotType, int64_t>(), "slot_index"_a, "output_count"_a,
             "segment_length"_a, "divisor_index"_a, "divisor_type"_a, "divisor_stride"_a);
    py::class_<RangeCheck>(module, "RangeCheck").def(py::init<int, SlotType, Integers, Integers>());
    py::class_<Parameter>(module, "Parameter").def(py::init<int, bool, int64_t, int64_t>());
    py::class_<KernelConfig>(module, "KernelConfig")
        .def(py::init<Integers, Integers, TileShape, bool, bool, bool, bool, std::vector<OffsetTable>,
                      std::vector<Slot>, Instructions, Instructions, std::vector<Reduction>,
                      std::vector<RangeCheck>>(),
             "sizes"_a, "block_shape"_a, "tile_shape"_a, "is_batch_innermost"_a, "has_overlapping_lines"_a,
             "outputs_may_alias"_a, "is_linear_combination"_a, "offset_tables"_a, "slots"_a, "prologue"_a,
             "body"_a, "reductions"_a, "range_checks"_a);
    module.def("make_launcher", make_launcher, "config"_a, "isa"_a, "argument_count"_a, "parameters"_a,
               "release_gil"_a);
}
