"""Builds fmkernels._native: the bindings once, and the kernels once for each instruction set."""

import itertools
import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

# Narrowest first: the linker keeps the first copy of an inline function, which must run on any CPU.
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = INSTRUCTION_SETS["avx2"] + [f"-mavx512{x}" for x in ("f", "bw", "dq", "vl")]

KERNEL_SOURCES = sorted(glob("csrc/elementwise/*.cpp") + glob("csrc/assignment/*.cpp"))

# FMA contraction is off, so that rounding does not depend on how the compiler optimized a loop.
KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno"]


class BuildPerInstructionSet(build_ext):
    def build_extension(self, ext):
        if not (self.force or newer_group(ext.depends, self.get_ext_fullpath(ext.name))):
            return

        def compile_source(instruction_set, source):
            return self.compiler.compile(
                [source],
                output_dir=f"{self.build_temp}/{instruction_set}",
                macros=[("ISA", instruction_set)],
                extra_postargs=ext.extra_compile_args + KERNEL_FLAGS + INSTRUCTION_SETS[instruction_set],
            )[0]

        instruction_sets, sources = zip(*itertools.product(INSTRUCTION_SETS, KERNEL_SOURCES))
        with ThreadPoolExecutor() as pool:
            ext.extra_objects = list(pool.map(compile_source, instruction_sets, sources))
        super().build_extension(ext)


native = Pybind11Extension(
    "fmkernels._native",
    sorted(glob("csrc/bindings/*.cpp")),
    depends=["setup.py", *glob("csrc/**/*.*", recursive=True)],
    cxx_std=17,
    optional=True,  # Without a compiler the package still installs, warns once, and runs on plain PyTorch.
)
ParallelCompile().install()
setup(ext_modules=[native], cmdclass={"build_ext": BuildPerInstructionSet})
