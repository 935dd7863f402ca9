#!/usr/bin/env bash
# Builds csrc with AddressSanitizer and UBSan in a temporary copy, and tests it with seeded random shapes,
# strides and dtypes on each instruction set. Requires g++, pybind11 and the `test` extra.
# Usage: scripts/sanitize.sh [example count per property test]
set -euo pipefail
cd "$(dirname "$0")/.."
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT
cp -r csrc fmkernels bench tests examples setup.py pyproject.toml README.md LICENSE "$build_directory"
cd "$build_directory"
rm -f fmkernels/*.so

flags="-fsanitize=address,undefined -fno-sanitize-recover=all"
CFLAGS="$flags" CXXFLAGS="$flags" LDFLAGS="$flags" python setup.py -q build_ext --inplace
ldd fmkernels/_native*.so | grep libasan > /dev/null

# Python is not built with the sanitizer, so the runtime is preloaded. Python itself leaks at exit.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 FMKERNELS_EXAMPLES=${1:-200} \
    python -m pytest -q --capture=sys -k "not triton and not reference" \
    tests/backends/test_properties.py tests/backends/cpu tests/ops/test_values.py \
    tests/integration/test_bad_input.py tests/coupling/test_{exact,conditions,manifolds}.py
