#include "client/python/binding/call.h"

#include <pthread.h>
#include <unistd.h>

namespace rdmareg::python {
namespace {

unsigned long main_thread = 0;

bool OnMainThread() { return PyThread_get_thread_ident() == main_thread; }

}  // namespace

Interruptible::Interruptible() {
  if (OnMainThread()) rdmareg_set_interrupt_check(RunHandlers, this);
}

Interruptible::~Interruptible() {
  if (OnMainThread()) rdmareg_set_interrupt_check(nullptr, nullptr);
}

bool Interruptible::RunPython(const std::function<bool()>& code) {
  if (raised_) return false;
  // The code may call the library, and it does so with the GIL or with a check of its own.
  if (OnMainThread()) rdmareg_set_interrupt_check(nullptr, nullptr);
  PyEval_RestoreThread(thread_);
  raised_ = !code();
  thread_ = PyEval_SaveThread();
  if (OnMainThread()) rdmareg_set_interrupt_check(RunHandlers, this);
  return !raised_;
}

int Interruptible::RunHandlers(void* self) {
  return !static_cast<Interruptible*>(self)->RunPython([] { return PyErr_CheckSignals() == 0; });
}

bool Check(rdmareg_reason reason) {
  if (PyErr_Occurred()) return false;
  return reason == RDMAREG_OK || Fail(reason, "%s", rdmareg_last_error());
}

bool Pause() {
  Try(usleep, 20);
  return PyErr_CheckSignals() == 0;
}

bool Birth::Watch() {
  const Ref threading = Ref::Steal(PyImport_ImportModule("threading"));
  if (!threading) return false;
  const Ref thread = Ref::Steal(PyObject_CallMethod(threading.get(), "main_thread", nullptr));
  const Ref ident = thread ? Ref::Steal(PyObject_GetAttrString(thread.get(), "ident")) : Raised();
  if (!ident) return false;
  main_thread = PyLong_AsUnsignedLong(ident.get());
  pthread_atfork(nullptr, nullptr, [] {
    ++forks;
    main_thread = PyThread_get_thread_ident();
  });
  return !PyErr_Occurred();
}

}  // namespace rdmareg::python
