#include "core/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <mutex>
#include <new>
#include <vector>

#include "core/errors.h"

namespace opweld {
namespace {

struct Job {
  const Task task;
  const int64_t count;
  int helpers_wanted = 0;
  std::atomic<int> helpers_working{0};
  std::atomic<int64_t> next{0};
  // TensorFlow's threads flush denormals, and a result must not depend on who computed it.
  std::fenv_t float_modes{};

  void work() {
    for (int64_t i = next++; i < count; i = next++) task(i);
  }
};

// The caller works too, and never waits for a helper to wake: only for tasks that have begun.
class OwnPool final : public Pool {
 public:
  void run(int64_t count, int threads, Task task) override {
    Job job{task, count};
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
    for (OwnPool& pool = *static_cast<OwnPool*>(argument);;) {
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

Pool& own_pool() {
  // Never destroyed, since its threads outlive `main`.
  static Pool& pool = *new OwnPool;
  return pool;
}

void Threads::run(int64_t tasks, Task task) const {
  if (count_ <= 1 || tasks <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  // A copy of the error stands in for `std::exception_ptr`, which needs a recent libstdc++.
  std::mutex mutex;
  int64_t failed = tasks;
  std::string problem;
  std::atomic<bool> out_of_memory{false};
  (pool_ ? *pool_ : own_pool()).run(tasks, count_, [&](int64_t i) {
    try {
      task(i);
    } catch (const std::invalid_argument& error) {
      const std::lock_guard lock(mutex);
      if (i < failed) failed = i, problem = error.what();
    } catch (const std::exception&) {
      out_of_memory = true;
    }
  });
  if (failed < tasks) throw std::invalid_argument(problem);
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace opweld
