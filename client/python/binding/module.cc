// rdmareg._native: the C ABI for the Python package, whose _native.pyi lists what is here.
//
// A Python object is made for each handle before the library is asked to fill it in, so no
// exception can come between a handle and its owner. Whatever must not be cut in two by Ctrl-C,
// such as taking a completion and recording it, is one call.
#include "client/python/binding/arguments.h"

PyMODINIT_FUNC PyInit__native() {
  using namespace rdmareg::python;  // NOLINT(google-build-using-namespace)
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rdmareg._native", nullptr, -1};
  Ref module = Ref::Steal(PyModule_Create(&definition));
  if (!module || !Birth::Watch()) return nullptr;
  for (const auto add :
       {AddArguments, AddBuffers, AddClients, AddDlpack, AddEndpoints, AddGpus, AddLeases, AddNames,
        AddPeers, AddPool, AddPulls, AddQueues, AddRegistration, AddRemotes, AddUpdates}) {
    if (!add(module.get())) return nullptr;
  }
  return module.release();
}
