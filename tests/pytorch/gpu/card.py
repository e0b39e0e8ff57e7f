"""The stand-in GPU's memory, and the functions of `torch.cuda` that report it."""

from collections import Counter

from knaplab.peak.catalogue import CARDS

WORKSPACES = {"T4": 8320 * 2**10, "H100": 32 * 2**20}  # PyTorch's defaults.
_NAMES = {"T4": "Tesla T4", "H100": "NVIDIA H100 80GB HBM3"}
_CAPABILITIES = {"T4": (7, 5), "H100": (9, 0)}
_SETS_THE_ROOM = ("capacity", "others", "context", "fraction")


class Card:
    """A GPU's memory. A test may set each of these at any time, or give it to `standing_in`.

    Attributes
    ----------
    capacity, others, context
        Bytes: the card's, those that other processes hold, and those of our CUDA context.
    fraction
        As `torch.cuda.set_per_process_memory_fraction` sets it.
    backend
        "native", "cudaMallocAsync", which reports no requested bytes, or "pluggable", which
        reports nothing.
    expandable
        Whether segments say that they are expandable. The memory never fragments.
    workspace
        The bytes that cuBLAS takes for good at each thread's first product. See `WORKSPACES`.
    calls
        How often each function of `torch.cuda` was called, by name.
    """

    FUNCTIONS = (
        "empty_cache",
        "get_allocator_backend",
        "get_device_capability",
        "get_device_name",
        "get_per_process_memory_fraction",
        "mem_get_info",
        "memory_snapshot",
        "memory_stats_as_nested_dict",  # memory_allocated and its like read this.
        "reset_peak_memory_stats",
        "set_per_process_memory_fraction",
        "synchronize",
    )

    def __init__(
        self,
        ledger,
        name,
        capacity=None,
        others=0,
        context=400_000_000,
        fraction=1.0,
        backend="native",
        expandable=False,
        workspace=0,
    ):
        vars(self).update(_ledger=ledger, others=others, context=context, fraction=fraction)
        self.name, self.backend, self.expandable, self.calls = name, backend, expandable, Counter()
        self.workspace = workspace
        self.capacity = CARDS[name].memory if capacity is None else capacity

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name in _SETS_THE_ROOM:
            left = self.capacity - self.others - self.context
            self._ledger.room = int(min(left, self.fraction * self.capacity))

    @property
    def current(self):
        """The bytes that live tensors asked for."""
        return self._ledger.requested.current

    @property
    def peak(self):
        return self._ledger.requested.peak

    @property
    def cached(self):
        """The bytes that are reserved, and that no tensor holds."""
        return self._ledger.reserved.current - self._ledger.allocated.current

    @property
    def refusals(self):
        """How often the allocator raised `torch.OutOfMemoryError`."""
        return self._ledger.refusals

    def leave_free(self, size):
        """Let other processes take all but ``size`` bytes beyond our live tensors."""
        self._ledger.reserved.current = self._ledger.allocated.current
        self.others = self.capacity - self.context - self._ledger.reserved.current - int(size)

    def empty_cache(self):
        self._ledger.reserved.current = self._ledger.allocated.current

    def get_allocator_backend(self):
        return self.backend

    def get_device_capability(self, device=None):
        return _CAPABILITIES[self.name]

    def get_device_name(self, device=None):
        return _NAMES[self.name]

    def get_per_process_memory_fraction(self, device=None):
        self._refuse("getMemoryFraction", "pluggable")
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, device=None):
        self.fraction = fraction

    def mem_get_info(self, device=None):
        taken = self.others + self.context + self._ledger.reserved.current
        return int(max(0, self.capacity - taken)), int(self.capacity)

    def memory_snapshot(self, mempool_id=None, include_traces=True):
        self._refuse("snapshot", "pluggable", "cudaMallocAsync")
        size = self._ledger.reserved.current
        return [{"device": 0, "total_size": size, "is_expandable": self.expandable}] * bool(size)

    def memory_stats_as_nested_dict(self, device=None):
        self._refuse("getDeviceStats", "pluggable")
        statistics = {
            f"{name}_bytes": {"all": {"current": count.current, "peak": count.peak}}
            for name, count in self._counts().items()
        }
        if self.backend != "native":
            statistics["requested_bytes"] = {"all": {"current": 0, "peak": 0}}
        return statistics | {"num_ooms": self.refusals}

    def reset_peak_memory_stats(self, device=None):
        self._refuse("resetPeakStats", "pluggable")
        for count in self._counts().values():
            count.peak = count.current

    def synchronize(self, device=None):
        """The CPU has no queue to wait for, so this is only counted."""

    def _counts(self):
        return {n: getattr(self._ledger, n) for n in ("requested", "allocated", "reserved")}

    def _refuse(self, feature, *backends):
        if self.backend in backends:
            raise RuntimeError(f"The {self.backend} allocator does not yet support {feature}.")
