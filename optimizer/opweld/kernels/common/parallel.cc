#include "common/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <mutex>
#include <new>
#include <vector>

// glibc 2.34 gave this function a new version. The old one is the same code, and loads anywhere.
#if defined(OPWELD_KERNEL_API) && defined(__GLIBC__) && defined(__x86_64__)
asm(".symver pthread_create, pthread_create@GLIBC_2.2.5");
#elif defined(OPWELD_KERNEL_API) && defined(__GLIBC__) && defined(__aarch64__)
asm(".symver pthread_create, pthread_create@GLIBC_2.17");
#endif

namespace opweld {
namespace {

struct Job {
  const std::function<void(int64_t)>& task;
  const int64_t count;
  int helpers_wanted = 0;
  std::atomic<int> helpers_working{0};
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
  // TensorFlow's threads flush denormals, and a result must not depend on who computed it.
  std::fenv_t float_modes{};

  void work() {
    try {
      for (int64_t i = next++; i < count; i = next++) task(i);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }
};

// The caller works too, and never waits for a helper to wake: only for tasks that have begun.
class Pool {
 public:
  void run(Job& job, int threads) {
    std::fegetenv(&job.float_modes);
    offer(job, threads);
    job.work();
    withdraw(job);
    while (job.helpers_working) sched_yield();
  }

 private:
  void offer(Job& job, int threads) {
    std::unique_lock lock(mutex_);
    jobs_.push_back(&job);
    const int helpers = std::min<int64_t>(job.count - 1, threads - ++busy_);
    job.helpers_wanted = helpers;
    for (pthread_t thread; started_ < helpers; ++started_) {
      if (pthread_create(&thread, nullptr, serve, this) != 0) break;
    }
    lock.unlock();
    for (int i = 0; i < helpers; ++i) pthread_cond_signal(&offered_);
  }

  void withdraw(Job& job) {
    const std::lock_guard lock(mutex_);
    jobs_.erase(std::find(jobs_.begin(), jobs_.end(), &job));
    --busy_;
  }

  Job& take() {
    const std::lock_guard lock(mutex_);
    for (;; pthread_cond_wait(&offered_, mutex_.native_handle())) {
      for (Job* job : jobs_) {
        if (job->helpers_wanted <= 0) continue;
        --job->helpers_wanted;
        ++job->helpers_working;
        ++busy_;
        return *job;
      }
    }
  }

  static void* serve(void* argument) {
    for (Pool& pool = *static_cast<Pool*>(argument);;) {
      Job& job = pool.take();
      std::fesetenv(&job.float_modes);
      job.work();
      --pool.busy_;
      --job.helpers_working;
    }
  }

  std::mutex mutex_;
  pthread_cond_t offered_ = PTHREAD_COND_INITIALIZER;
  std::vector<Job*> jobs_;
  std::atomic<int> busy_{0};
  int started_ = 0;
};

}  // namespace

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  // Never destroyed, since its threads outlive `main`.
  static Pool& pool = *new Pool;
  Job job{task, count};
  if (threads > 1 && count > 1) {
    pool.run(job, threads);
  } else {
    job.work();
  }
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace opweld
