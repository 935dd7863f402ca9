"""Measures the wall time, GPU time and peak memory of a callable."""

import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

# A sample lasts at least this long, so that the clock and the final synchronization are negligible.
MIN_SAMPLE_SECONDS = {"cpu": 0.0005, "cuda": 0.01}
MIN_SAMPLE_COUNT = 3
MAX_SAMPLE_SECONDS = 1.0  # A slower call is timed once in each run.


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure_wall_time(call: Callable[[], Any], device: torch.device, seconds: float = 0.1) -> float:
    """Returns the median seconds per call, sampling for about `seconds`.

    On a GPU the calls of a sample are queued back to back, so this is the larger of host time and GPU time.
    """

    def measure_sample(call_count: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / call_count

    call_count = 1
    while (estimate := measure_sample(call_count)) * call_count < MIN_SAMPLE_SECONDS[device.type] / 2:
        call_count = max(2 * call_count, int(MIN_SAMPLE_SECONDS[device.type] / estimate))
    if estimate > MAX_SAMPLE_SECONDS:
        return estimate
    sample_count = max(MIN_SAMPLE_COUNT, int(seconds / (estimate * call_count)))
    return statistics.median(measure_sample(call_count) for _ in range(sample_count))


def profile_kernels(call: Callable[[], Any], device: torch.device, call_count: int = 3) -> dict[str, tuple]:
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


def measure_peak_bytes(call: Callable[[], Any], device: torch.device) -> int:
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


def measure_call(call: Callable[[], Any], device: torch.device, seconds: float, gpu_time: bool) -> dict:
    """Returns "peak_bytes" and "wall" seconds; with `gpu_time`, also "kernels" and their "gpu" seconds."""
    measurement: dict[str, Any] = {"peak_bytes": measure_peak_bytes(call, device)}
    measurement["wall"] = measure_wall_time(call, device, seconds)
    if gpu_time:
        kernels = profile_kernels(call, device, call_count=5 if measurement["wall"] < 0.005 else 1)
        measurement.update(kernels=kernels, gpu=sum(duration for _, duration in kernels.values()))
    return measurement


@functools.cache
def measure_copy(bytes_moved: int, device: torch.device, gpu_time: bool) -> dict:
    """Measures a copy between two existing tensors that reads and writes `bytes_moved` bytes in total."""
    source, destination = (torch.rand(max(bytes_moved // 8, 1), device=device) for _ in range(2))
    return measure_call(lambda: destination.copy_(source), device, 0.03, gpu_time)
