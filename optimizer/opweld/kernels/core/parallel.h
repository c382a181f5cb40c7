// Splits a large call across threads.
#pragma once

#include <cstdint>

namespace opweld {

// A reference to a function of a task's number.
class Task {
 public:
  template <class Function>
  Task(const Function& function)
      : function_(&function),
        call_([](const void* f, int64_t i) { (*static_cast<const Function*>(f))(i); }) {}

  void operator()(int64_t i) const { call_(function_, i); }

 private:
  const void* function_;
  void (*call_)(const void*, int64_t);
};

// Where tasks run. A binding implements it if its runtime lends threads.
class Pool {
 public:
  // Calls `task(i)`, which does not throw, for each i below `count`. Returns when all are done.
  virtual void run(int64_t count, int threads, Task task) = 0;

 protected:
  ~Pool() = default;
};

// For runtimes that lend no threads. It starts none until a call asks for more than one, and
// threads that concurrent calls keep busy count towards what a call asks for.
Pool& own_pool();

// The threads that one call may use, the caller's included. `Call::threads_for` gives them.
class Threads {
 public:
  Threads(int count = 1, Pool* pool = nullptr) : count_(count), pool_(pool) {}

  int count() const { return count_; }
  // Calls `task(i)` for each i below `tasks`. If some fail, the lowest one's error is thrown.
  void run(int64_t tasks, Task task) const;

 private:
  int count_;
  Pool* pool_;
};

}  // namespace opweld
