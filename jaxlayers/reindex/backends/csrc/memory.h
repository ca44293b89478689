// Allocates scratch memory, and asks for huge pages so that large buffers take few page faults.
#pragma once

#include <cstdint>
#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jaxlayers {

// Asks Linux to back `buffer` with huge pages. Filling a fresh buffer costs more in page faults
// than in arithmetic, and a huge page takes one fault where small pages take 512. Touching a huge
// page allocates all 2 MiB of it, so call this only for a buffer that will be written in full.
inline void AdviseHugePages([[maybe_unused]] void* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(buffer);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory that starts on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t bytes) : lines_(new Line[(bytes + sizeof(Line) - 1) / sizeof(Line)]) {
    AdviseHugePages(lines_.get(), bytes);
  }

  template <typename T = char>
  T* get() const {
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
};

}  // namespace jaxlayers
