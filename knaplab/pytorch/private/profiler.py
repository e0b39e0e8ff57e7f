"""The CPU's allocations, as PyTorch's profiler sees them."""

from collections.abc import Callable
from typing import Any, cast

import torch


def is_profiling() -> bool:
    """Whether a profiler is running. Only one can."""
    return bool(torch._C._autograd._profiler_enabled())


def cpu_allocations(run: Callable[[], object]) -> list[int]:
    """The bytes of each allocation (positive) and release (negative) in a call, in order."""
    # The newer profiler writes to stderr each time that it starts and stops.
    profiler, autograd = torch._C._profiler, cast(Any, torch._C._autograd)
    only_memory = False, True, False, False, False
    autograd._enable_profiler_legacy(
        profiler.ProfilerConfig(
            profiler.ProfilerState.CPU, *only_memory, profiler._ExperimentalConfig()
        )
    )
    try:
        run()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]
