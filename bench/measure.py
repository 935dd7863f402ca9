"""The measurements that pytest-benchmark lacks: GPU time, peak memory and copy bandwidth."""

import datetime
import functools
import importlib.metadata
import itertools
import platform
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

# A round lasts at least this long, so that the clock and the final synchronization are negligible.
MIN_ROUND_SECONDS = {"cpu": 0.0005, "cuda": 0.01}
SINGLE_ROUND_SECONDS = 0.5  # A slower call is timed once in each run.
PACKAGES = [
    *("diffusers", "flash-sinkhorn", "flow_matching", "jvp_flash_attention", "lap", "liger-kernel", "numpy"),
    *("pot", "scipy", "torch", "torchcfm", "torchdiffeq", "triton"),
]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def read_synchronized_clock() -> float:
    """The timer on a GPU. A round's calls are queued back to back, so it sees the slower of host and GPU."""
    torch.cuda.synchronize()
    return time.perf_counter()


def measure_wall_time(call: Call, device: torch.device, seconds: float = 0.1) -> float:
    """Returns the median seconds per call, for a measurement that is not a benchmark case."""
    clock = read_synchronized_clock if device.type == "cuda" else time.perf_counter
    timer, round_count = timeit.Timer(call, timer=clock), 7
    call_count = max(1, int(seconds / round_count / min(timer.repeat(2, 1))))
    return statistics.median(timer.repeat(round_count, call_count)) / call_count


def profile_kernels(call: Call, device: torch.device, call_count: int = 3) -> dict[str, tuple]:
    """Returns (launches per call, GPU seconds per call) for each kernel, memcpy and memset, by name."""
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(call_count):
            call()
        synchronize(device)
    durations = defaultdict(list)
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            durations[event.name()].append(event.duration_ns() / 1e9)
    return {name: (len(values) / call_count, sum(values) / call_count) for name, values in durations.items()}


def measure_peak_bytes(call: Call, device: torch.device) -> int:
    """Returns the peak memory that `call` takes from torch's allocator, including its result."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated_before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - allocated_before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def measure_peak_bytes_and_time(call: Call, device: torch.device) -> tuple[int, float]:
    """Returns the peak memory of one call, and its duration in seconds without the profiler's start-up."""
    clock_readings = []

    def call_between_clock_readings() -> None:
        clock_readings.append(time.perf_counter())
        call()
        synchronize(device)
        clock_readings.append(time.perf_counter())

    peak_bytes = measure_peak_bytes(call_between_clock_readings, device)
    return peak_bytes, clock_readings[1] - clock_readings[0]


def measure_gpu_time(call: Call, device: torch.device, call_count: int = 5) -> dict:
    """Returns the "kernels" of `profile_kernels`, and their total seconds as "gpu"."""
    kernels = profile_kernels(call, device, call_count)
    return {"kernels": kernels, "gpu": sum(duration for _, duration in kernels.values())}


@functools.cache
def measure_copy(bytes_moved: int, device: torch.device, gpu_time: bool) -> dict:
    """Measures a copy between two existing tensors that reads and writes `bytes_moved` bytes in total."""
    source, destination = (torch.ones(max(bytes_moved // 8, 1), device=device) for _ in range(2))
    copy = functools.partial(destination.copy_, source)
    return {"wall": measure_wall_time(copy, device, 0.03)} | (
        measure_gpu_time(copy, device) if gpu_time else {}
    )


def describe_environment(device: torch.device) -> dict:
    is_gpu = device.type == "cuda"
    return {
        "device_type": device.type,
        "hardware": torch.cuda.get_device_name(device)
        if is_gpu
        else torch.cpu.get_capabilities()["cpu_name"],
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "versions": {
            name: package.version
            for name in PACKAGES
            for package in importlib.metadata.distributions(name=name)
        },
        "date": datetime.date.today().isoformat(),
    }
