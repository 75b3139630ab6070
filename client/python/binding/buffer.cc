// The buffer protocol joined the limited API in Python 3.11, and only this file sees it. Python 3.9
// and 3.10 export the same functions, slot and struct, and being closed to changes they always
// will.
#undef Py_LIMITED_API
#define Py_LIMITED_API 0x030b0000

#include "client/python/binding/buffer.h"

#include <cstring>

#include "client/python/binding/arguments.h"

namespace rdmareg::python {
namespace {

// What a memoryview of ours is a view of.
struct Memory {
  static constexpr char kName[] = "rdmareg._native.Memory";
  void Traverse(const Visitor& visit) const { visit(owner); }

  void* pointer = nullptr;
  size_t length = 0;
  bool writable = false;
  Ref owner;
};

int Export(PyObject* self, Py_buffer* view, int flags) {
  const auto memory = Handle<Memory>::Of(self);
  return PyBuffer_FillInfo(view, self, memory->pointer, memory->length, !memory->writable, flags);
}

Ref View(Pointer<>& pointer, Unsigned<Py_ssize_t, "the length">& length, Flag& writable,
         Ref& owner) {
  return ViewOf(*pointer, *length, *writable, owner);
}

Ref AddressOf(Ref& object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object.get(), &view, PyBUF_STRIDES) != 0) return Raised();
  const void* const first = view.buf;
  PyBuffer_Release(&view);
  return Value(first);
}

bool CopyHost(Pointer<>& to, Pointer<>& from, Length& length) {
  const WithoutGil scope;
  if (*length > 0) std::memmove(*to, *from, *length);
  return true;
}

}  // namespace

Ref ViewOf(void* pointer, size_t length, bool writable, Ref owner) {
  const auto memory = Handle<Memory>::New();
  if (!memory) return Raised();
  memory->pointer = pointer;
  memory->length = length;
  memory->writable = writable;
  memory->owner = std::move(owner);
  return Ref::Steal(PyMemoryView_FromObject(memory.get()));
}

bool CopyUnsignedArray(PyObject* object, std::vector<uint64_t>& numbers) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_ND | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::string_view format = view.format != nullptr ? view.format : "B";
  const bool is_signed = format == "q" || format == "l";
  const bool fits = view.ndim == 1 && view.itemsize == sizeof(uint64_t) &&
                    (is_signed || format == "Q" || format == "L");
  if (fits && view.len > 0) {
    numbers.resize(view.len / sizeof(uint64_t));
    std::memcpy(numbers.data(), view.buf, view.len);
  }
  PyBuffer_Release(&view);
  const auto negative = [](uint64_t number) { return number > INT64_MAX; };
  return fits && !(is_signed && std::any_of(numbers.begin(), numbers.end(), negative));
}

bool AddBuffers(PyObject* module) {
  static PyMethodDef functions[] = {
      Bind<View>("view"), Bind<AddressOf>("address_of"), Bind<CopyHost>("copy_host"), {}};
  return Handle<Memory>::Define(nullptr, {{Py_bf_getbuffer, reinterpret_cast<void*>(Export)}}) &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
