// The arguments and results of calls on named buffers.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_NAMES_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_NAMES_H_

#include "client/python/binding/lease.h"

namespace rdmareg::python {

using Uuid = Text<"the GPU's UUID">;

struct Name : Text<"the name"> {
  bool Load(PyObject* object);
};

struct NameOptions {
  bool Load(PyObject* fields);

  rdmareg_name_options raw = {};
  Bytes<"the metadata"> metadata;
  Uuid gpu;
  Devices devices;
};

// An rdmareg.NameInfo.
Ref NameInfoOf(const rdmareg_name_info* info);

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_NAMES_H_
