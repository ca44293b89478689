// The least that any backward pass must do: read the cotangent once and write the result once.
// It has the kernel's threads and huge pages, so that neither counts in the kernel's favour.
#include <cstring>

#include "memory.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error Touch(ffi::ThreadPool pool, ffi::AnyBuffer in, ffi::Result<ffi::AnyBuffer> out) {
  const int64_t words = in.size_bytes() / 8, bytes = out->size_bytes();
  const int64_t tasks = 1 + (words * 8 + bytes) / (2 << 20);
  const auto* from = static_cast<const uint64_t*>(in.untyped_data());
  auto* to = static_cast<char*>(out->untyped_data());
  jaxlayers::AdviseHugePages(to, bytes);
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  jaxlayers::ParallelFor({pool.num_threads(), schedule}, tasks, [&](int64_t task, int64_t) {
    // Four streams keep more lines in flight than one.
    const int64_t first = words * task / tasks, last = words * (task + 1) / tasks;
    const int64_t quarter = (last - first) / 4;
    uint64_t sum = 0;
    for (int64_t i = first; i < first + quarter; ++i) {
      sum += from[i] + from[i + quarter] + from[i + 2 * quarter] + from[i + 3 * quarter];
    }
    for (int64_t i = first + 4 * quarter; i < last; ++i) sum += from[i];
    const int64_t begin = bytes * task / tasks, end = bytes * (task + 1) / tasks;
    std::memset(to + begin, sum ^ sum >> 32, end - begin);
  });
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Floor, Touch,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
