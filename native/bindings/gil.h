// Working and waiting without the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <optional>

namespace dla::bindings {

namespace py = pybind11;

// Makes a call that may ask for the GIL. At exit Python would unwind a daemon thread there, which C++ does not survive,
// so this parks it instead. `call` must be plain C.
// A `catch` would not do: that aborts if another exception is being handled.
template <typename Call>
[[gnu::noinline]] void parking_at_exit(Call call) {
  struct Guard {
    ~Guard() {
      while (!has_returned) pause();
    }
    bool has_returned = false;
  } guard;
  call();
  guard.has_returned = true;
}

inline void restore_thread(PyThreadState* state) {
  parking_at_exit([state] { PyEval_RestoreThread(state); });
}

// Releases the GIL for a scope. pybind11's gil_scoped_release would abort the process in a daemon thread at exit.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { restore_thread(state_); }

 private:
  PyThreadState* const state_;
};

// Runs Python's signal handlers from within WithoutGil, and throws what they raise.
inline void yield_to_signals() {
  restore_thread(PyGILState_GetThisThreadState());
  std::optional<py::error_already_set> raised;
  if (PyErr_CheckSignals() != 0) raised.emplace();
  PyEval_SaveThread();
  if (raised) throw *raised;
}

}  // namespace dla::bindings
