// Python's buffer protocol.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_BUFFER_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_BUFFER_H_

#include "client/python/binding/object.h"

namespace rdmareg::python {

// A memoryview of host memory, which keeps `owner` alive.
Ref ViewOf(void* pointer, size_t length, bool writable, Ref owner);

// Copies a flat array of 64-bit integers of which none is negative. For any other object it
// returns false and raises nothing.
bool CopyUnsignedArray(PyObject* object, std::vector<uint64_t>& numbers);

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_BUFFER_H_
