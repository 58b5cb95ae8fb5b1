// Scopes with and without the GIL. Before 3.14, a Python that is exiting ends a daemon thread that asks for the GIL by
// unwinding its stack, which would abort the process in a destructor. Here such a thread sleeps instead.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace fusee {

[[noreturn]] inline void sleep_until_exit() {
  while (true) pause();
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      sleep_until_exit();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() {
    try {
      state_ = PyGILState_Ensure();
    } catch (...) {
      sleep_until_exit();
    }
  }
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace fusee
