// A CPU allocator with a GPU's counters and a capacity. allocator.py builds and installs it.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace {

struct Count {
  int64_t current, peak;

  void add(int64_t bytes) { peak = std::max(peak, current += bytes); }
};

// allocator.py has the same layout.
struct Ledger {
  Count requested, allocated, reserved;
  int64_t room, refusals, host_size;
};

Ledger ledger;
c10::Allocator* previous = nullptr;  // Null unless ours is installed.
thread_local int uncounted = 0;
// Never destroyed, as tensors are still freed while the process exits.
auto& lock = *new std::mutex;
auto& sizes = *new std::unordered_map<void*, int64_t>;

int64_t rounded(int64_t bytes) { return (bytes + 511) / 512 * 512; }

void release(void* data) {
  {
    std::lock_guard<std::mutex> held(lock);
    if (auto found = sizes.find(data); found != sizes.end()) {
      ledger.requested.add(-found->second);
      ledger.allocated.add(-rounded(found->second));
      sizes.erase(found);
    }
  }
  c10::profiledCPUMemoryReporter().Delete(data);
  c10::free_cpu(data);
}

void* acquire(int64_t bytes) {
  std::lock_guard<std::mutex> held(lock);
  if (!previous || uncounted || !bytes || bytes == ledger.host_size) return c10::alloc_cpu(bytes);
  int64_t needed = ledger.allocated.current + rounded(bytes);
  if (needed > ledger.reserved.current && needed > ledger.room) {
    // CUDA's allocator frees its cache and tries again before it gives up.
    ledger.reserved.current = ledger.allocated.current;
    ledger.refusals++;
    C10_THROW_ERROR(
        OutOfMemoryError, c10::str("CUDA out of memory. Tried to allocate ", bytes, " bytes."));
  }
  void* data = c10::alloc_cpu(bytes);
  sizes[data] = bytes;
  ledger.requested.add(bytes);
  ledger.allocated.add(rounded(bytes));
  ledger.reserved.add(std::max<int64_t>(0, needed - ledger.reserved.current));
  return data;
}

struct Counting final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = acquire(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

auto* counting = new Counting;

}  // namespace

extern "C" {

Ledger* install() {
  std::lock_guard<std::mutex> held(lock);
  ledger = {};
  previous = c10::GetCPUAllocator();
  c10::SetCPUAllocator(counting);
  return &ledger;
}

void uninstall() {
  std::lock_guard<std::mutex> held(lock);
  c10::SetCPUAllocator(previous);
  previous = nullptr;
  sizes.clear();
}

void pause_counting(int change) { uncounted += change; }
}
