#include "client/python/binding/object.h"

#include <cstdarg>
#include <cstring>
#include <string_view>

namespace rdmareg::python {
namespace {

Ref ErrorOf(rdmareg_reason reason, const Ref& message) {
  return Make("Error", Tuple({rdmareg_reason_name(reason), message}));
}

}  // namespace

Value::Value(const char* text)
    : Ref(Steal(PyUnicode_DecodeUTF8(text, text != nullptr ? std::strlen(text) : 0, "replace"))) {}

Ref BytesOf(const void* data, size_t length) {
  return Ref::Steal(PyBytes_FromStringAndSize(static_cast<const char*>(data), length));
}

Ref Tuple(std::initializer_list<Value> items) {
  Ref tuple = Ref::Steal(PyTuple_New(items.size()));
  for (Py_ssize_t index = 0; const Value& item : items) {
    if (!tuple || !item) return Raised();
    PyTuple_SetItem(tuple.get(), index++, Ref(item).release());
  }
  return tuple;
}

Ref TupleOf(const Ref& list) { return list ? Ref::Steal(PyList_AsTuple(list.get())) : Raised(); }

Ref DictOf(const Ref& list_of_pairs) {
  Ref dict = list_of_pairs ? Ref::Steal(PyDict_New()) : Raised();
  if (!dict || PyDict_MergeFromSeq2(dict.get(), list_of_pairs.get(), 1) != 0) return Raised();
  return dict;
}

Ref Dict(Fields fields) {
  Ref dict = Ref::Steal(PyDict_New());
  for (const auto& [key, value] : fields) {
    if (!dict || !value || PyDict_SetItemString(dict.get(), key, value.get()) != 0) return Raised();
  }
  return dict;
}

// The package imports this module, so its classes can only be looked up when they are needed.
Ref PublicClass(const char* name) {
  static PyObject* package = nullptr;
  if (PyErr_Occurred()) return Raised();
  if (package == nullptr) package = PyImport_ImportModule("rdmareg");
  Ref scope = Ref::Share(package);
  if (constexpr std::string_view kGpu = "gpu."; scope && std::string_view(name).starts_with(kGpu)) {
    scope = Ref::Steal(PyObject_GetAttrString(package, "gpu"));
    name += kGpu.size();
  }
  return scope ? Ref::Steal(PyObject_GetAttrString(scope.get(), name)) : Raised();
}

Ref Make(const char* name, Fields fields) {
  const Ref keywords = Dict(fields);
  const Ref type = PublicClass(name);
  return type ? Ref::Steal(PyObject_Call(type.get(), Tuple({}).get(), keywords.get())) : Raised();
}

Ref Make(const char* name, const Ref& arguments) {
  const Ref type = PublicClass(name);
  return type ? Ref::Steal(PyObject_CallObject(type.get(), arguments.get())) : Raised();
}

const char* NameOf(uint32_t value, std::initializer_list<std::pair<uint32_t, const char*>> names) {
  for (const auto& [known, name] : names) {
    if (known == value) return name;
  }
  return "unknown";
}

Ref ErrorOf(rdmareg_reason reason, const char* message) {
  return reason == RDMAREG_OK ? None() : ErrorOf(reason, Value(message));
}

Raised Fail(rdmareg_reason reason, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const Ref message = Ref::Steal(PyUnicode_FromFormatV(format, arguments));
  va_end(arguments);
  if (const Ref error = ErrorOf(reason, message)) {
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  }
  return {};
}

Ref TypeName(PyObject* object) {
  return Ref::Steal(
      PyObject_GetAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__"));
}

}  // namespace rdmareg::python
