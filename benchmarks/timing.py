"""Time a function on any device."""

import gc
import statistics
import time

import torch


def seconds(function, device="cpu", repeats=5, warm_ups=2):
    """The median."""
    times = []
    for _ in range(warm_ups + repeats):
        _wait(device)
        start = time.perf_counter()
        function()
        _wait(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


def free_memory(device):
    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def hardware(device):
    if device == "cpu":
        return f"{torch.get_num_threads()} CPU threads"
    return torch.cuda.get_device_name()


def _wait(device):
    if device != "cpu":
        torch.cuda.synchronize()
