"""Time a function, and measure its memory, on any device. A CPU's memory needs Linux."""

import ctypes
import gc
import os
import re
import statistics
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch

_STATUS, _CPU = Path("/proc/self/status"), Path("/proc/cpuinfo")


def seconds(function, device="cpu", repeats=5, warm_ups=2, average=statistics.median):
    times = []
    for _ in range(warm_ups + repeats):
        _wait(device)
        start = time.perf_counter()
        function()
        _wait(device)
        times.append(time.perf_counter() - start)
    return average(times[warm_ups:])


def free_memory(device):
    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    elif _STATUS.exists():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh


def peak_gb(device):
    """Since the last `free_memory`."""
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e9
    return resident_bytes("VmHWM") / 1e9 if _STATUS.exists() else float("nan")


@contextmanager
def anonymous_peak():
    """Gives a list whose item is how far memory has risen, the mapped pages of files aside."""
    before, peak, done = resident_bytes("RssAnon"), [0], threading.Event()

    def sample():
        peak[0] = max(peak[0], resident_bytes("RssAnon") - before)

    def keep_sampling():
        while not done.wait(0.005):
            sample()

    threading.Thread(target=keep_sampling).start()
    try:
        yield peak
    finally:
        done.set()
    sample()


def resident_bytes(kind):
    return 1024 * int(re.search(rf"{kind}:\s+(\d+)", _STATUS.read_text())[1])


def choose_sparsify_decoder(device):
    """Call before importing sparsify, which would take Triton's even on a CPU."""
    if device == "cpu":
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"


def hardware(device):
    if device != "cpu":
        return torch.cuda.get_device_name()
    facts = _CPU.read_text() if _CPU.exists() else ""
    name = " ".join(re.findall(r"(?:model name|cpu family)\s*: (.*)", facts)[1::-1])
    return f"{name}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


def with_range(values):
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def _wait(device):
    if device != "cpu":
        torch.cuda.synchronize()
