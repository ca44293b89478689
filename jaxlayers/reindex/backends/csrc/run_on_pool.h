// Runs a kernel on XLA's thread pool, and reports a failed allocation as an XLA error.
#pragma once

#include <functional>
#include <new>

#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxlayers {

namespace ffi = xla::ffi;

template <typename Kernel>
ffi::Error Run(ffi::ThreadPool& pool, Kernel kernel) {
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  try {
    kernel(Threads{pool.num_threads(), schedule});
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxlayers ran out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace jaxlayers
