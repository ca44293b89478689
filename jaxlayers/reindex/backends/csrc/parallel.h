// A parallel loop on a thread pool that the caller provides, which is XLA's.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace jaxlayers {

struct Threads {
  int64_t count;
  std::function<void(std::function<void()>)> schedule;

  // Returns this pool with its thread count limited to the number that is worth waking for a kernel
  // that reads and writes `bytes` bytes.
  Threads For(int64_t bytes) const {
    constexpr int64_t kBytesPerThread = 1 << 20;
    return {std::max<int64_t>(1, std::min(count, bytes / kBytesPerThread)), schedule};
  }
};

// Puts this thread in the default floating-point mode for the lifetime of the object. XLA flushes
// subnormals to zero on some threads, and a sum must not depend on which thread computed it.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// Calls body(task, worker) for each task in [0, tasks), with worker in [0, threads.count).
//
// The calling thread runs tasks too, and waits only for tasks that another thread has begun. So the
// loop ends even if the caller belongs to the pool and every other thread of the pool is blocked.
template <typename Body>
void ParallelFor(const Threads& threads, int64_t tasks, const Body& body) {
  const int64_t workers = std::min(threads.count, tasks);
  if (workers == 0) return;

  // Each worker has a share of consecutive tasks. It starts on its own share, so that workers write
  // to different pages of memory, and then steals tasks from the other shares.
  struct alignas(64) Share {
    std::atomic<int64_t> claimed{0}, done{0};
  };
  // The counters are held by a shared_ptr, because a pool thread may start after this function has
  // returned. Such a late thread finds no task left, and touches nothing but the counters.
  const std::shared_ptr<Share[]> shares(new Share[workers]);
  const int64_t grain = 1 + tasks / (workers * 128);
  const auto start = [=](int64_t share) { return tasks * share / workers; };

  const auto work = [=, body = &body](int64_t worker) {
    const DefaultFloatEnvironment environment;
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t s = (worker + turn) % workers;
      Share& share = shares[s];
      for (int64_t first; (first = start(s) + share.claimed.fetch_add(grain)) < start(s + 1);) {
        const int64_t last = std::min(first + grain, start(s + 1));
        for (int64_t task = first; task < last; ++task) (*body)(task, worker);
        share.done += last - first;
      }
    }
  };
  // The lambda is noexcept, so an exception inside it ends the process. If the exception left
  // ParallelFor instead, pool threads could go on writing to buffers that the caller has freed.
  [&]() noexcept {
    for (int64_t worker = 1; worker < workers; ++worker) threads.schedule([=] { work(worker); });
    work(0);
  }();
  for (int64_t s = 0; s < workers; ++s) {
    while (shares[s].done < start(s + 1) - start(s)) std::this_thread::yield();
  }
}

}  // namespace jaxlayers
