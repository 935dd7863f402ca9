// Runtime dispatch between instruction sets. setup.py compiles each kernel source once per instruction set,
// with the macro ISA defined as the namespace to compile into.
#pragma once

// clang-format off
#if defined(__x86_64__)
#define DECLARE_PER_ISA(declaration) \
    namespace baseline { declaration; } namespace avx2 { declaration; } namespace avx512 { declaration; }
#define PICK_FOR_ISA(isa, function) \
    ((isa) == "avx512" ? avx512::function : (isa) == "avx2" ? avx2::function : baseline::function)
#else
#define DECLARE_PER_ISA(declaration) namespace baseline { declaration; }
#define PICK_FOR_ISA(isa, function) ((void)(isa), baseline::function)
#endif
// clang-format on
