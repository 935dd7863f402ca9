"""Measures the generated kernels' GPU time at each block size and warp count: `python -m bench.sweep`."""

import argparse
import itertools
import multiprocessing
import re

import torch

from bench.cases import gpu_ops
from bench.harness import OURS
from bench.measure import profile_kernels
from bench.report import format_table
from fmkernels.backends.triton import indexing
from fmkernels.ops import plan_cache

SETTINGS = list(itertools.product((1024, 2048, 4096), (2, 4, 8)))
DEVICE = torch.device("cuda")


def measure_settings(case_index, settings):
    """Returns the GPU microseconds of each kernel of one case, for each (BLOCK_SIZE, WARP_COUNT)."""
    call, cells = gpu_ops.CASES[case_index].build(DEVICE).implementations[OURS], []
    for indexing.BLOCK_SIZE, indexing.WARP_COUNT in settings:
        plan_cache.clear_plans()
        call()
        kernels = profile_kernels(call, DEVICE).items()
        cells.append(
            "+".join(f"{seconds * 1e6:.0f}" for name, (_, seconds) in kernels if name.isidentifier())
        )
    return cells


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("--match", default=r"^training ops \| .*(\[32,|odd|points|sliced|last|transposed)")
    pattern = parser.parse_args().match
    names = {i: f"{case.operation} | {case.size}" for i, case in enumerate(gpu_ops.CASES)}
    indices = [index for index, name in names.items() if re.search(pattern, name)]
    with multiprocessing.get_context("spawn").Pool(len(indices)) as pool:  # Fills Triton's disk cache.
        pool.starmap(measure_settings, [(index, SETTINGS) for index in indices])
    header = ["Case", *(f"{block_size}, {warp_count} warps" for block_size, warp_count in SETTINGS)]
    rows = [[names[index].replace(" |", ","), *measure_settings(index, SETTINGS)] for index in indices]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
