// Calls into the library, which run without the GIL.
//
// At exit, Python ends a daemon thread by unwinding it from the point where it takes the GIL. The
// binding is built without exceptions, so that this runs none of its destructors.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_CALL_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_CALL_H_

#include "client/python/binding/object.h"

namespace rdmareg::python {

// Lets other threads run for as long as it lives.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

 protected:
  PyThreadState* thread_;
};

// The same, and on the main thread the library's waits run Python's signal handlers. If one
// raises, the wait ends and the exception stays set, even where the call itself succeeds.
class Interruptible : WithoutGil {
 public:
  Interruptible();
  ~Interruptible();

  // For a callback of the library's: runs `code` with the GIL. If that returns false it has raised,
  // which ends the waits as a signal handler's exception does.
  bool RunPython(const std::function<bool()>& code);

 private:
  static int RunHandlers(void* self);

  bool raised_ = false;
};

// Raises this thread's last error, unless `reason` is OK or a signal handler has raised already.
bool Check(rdmareg_reason reason);

template <typename Function, typename... Arguments>
rdmareg_reason Try(Function function, Arguments... arguments) {
  const Interruptible scope;
  return function(arguments...);
}

template <typename Function, typename... Arguments>
bool Call(Function function, Arguments... arguments) {
  return Check(Try(function, arguments...));
}

// One step of waiting for another thread to come back from the library.
bool Pause();

// A zeroed C struct that knows its size.
template <typename T>
T Sized() {
  return {.size = sizeof(T)};
}

// Owns what the library has allocated.
template <typename T, void (*kFree)(T*)>
struct Owned {
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (raw == nullptr) return;
    const WithoutGil scope;
    kFree(raw);
  }

  T* raw = nullptr;
};

// The process that an object was made in.
class Birth {
 public:
  bool inherited() const { return forks_ != forks; }

  // Learns which thread is the main one, and starts to count forks.
  static bool Watch();

 private:
  static inline uint32_t forks = 0;
  uint32_t forks_ = forks;
};

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_CALL_H_
