// Lets other Python threads run while it lives.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace psrt {

class ReleasedGil {
 public:
  explicit ReleasedGil(bool worthwhile = true) : state_(worthwhile ? PyEval_SaveThread() : nullptr) {}
  ReleasedGil(const ReleasedGil&) = delete;

  // While the interpreter exits, it ends a thread that asks for the GIL by unwinding it, which would abort the process.
  ~ReleasedGil() {
    try {
      if (state_) PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_;
};

}  // namespace psrt
