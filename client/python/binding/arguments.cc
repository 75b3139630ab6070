#include "client/python/binding/arguments.h"

#include <cmath>
#include <cstring>

#include "client/python/binding/buffer.h"

namespace rdmareg::python {
namespace {

// Clears the exception if it is of this kind, so that the caller can raise a clearer one.
bool Caught(PyObject* kind) {
  if (!PyErr_ExceptionMatches(kind)) return false;
  PyErr_Clear();
  return true;
}

Raised WrongType(PyObject* object, const char* what, const char* wanted) {
  PyErr_Format(PyExc_TypeError, "%s must be %s, not a %S", what, wanted, TypeName(object).get());
  return {};
}

// The same checks, for arguments that Python code uses before the library does.

Ref CheckUnsigned(Ref& object, Text<"the words">& what) {
  uint64_t value = 0;
  if (!LoadUnsigned(object.get(), *what, 64, RDMAREG_RANGE, value)) return Raised();
  return Value(value);
}

Ref CheckBytes(Ref& object, Text<"the words">& what) {
  Ref bytes;
  return LoadBytes(object.get(), *what, bytes) ? bytes : Raised();
}

Ref CheckNumbers(Ref& object, Text<"the words">& what) {
  std::vector<uint64_t> numbers;
  return LoadNumbers(object.get(), *what, numbers) ? List(numbers) : Raised();
}

}  // namespace

bool LoadUnsigned(PyObject* object, const char* what, int bits, rdmareg_reason reason,
                  uint64_t& value) {
  const Ref number = Ref::Steal(PyNumber_Index(object));
  if (!number) return Caught(PyExc_TypeError) && WrongType(object, what, "an integer");
  value = PyLong_AsUnsignedLongLong(number.get());
  const bool overflowed = value == UINT64_MAX && PyErr_Occurred() && Caught(PyExc_OverflowError);
  if (!overflowed && (bits == 64 || value >> bits == 0)) return true;
  return Fail(reason, "%s is %S; it must be from 0 to 2**%d - 1", what, number.get(), bits);
}

bool LoadText(PyObject* object, const char* what, Ref& utf8) {
  Ref text = Ref::Steal(PyOS_FSPath(object));
  if (!text) return Caught(PyExc_TypeError) && WrongType(object, what, "a str");
  if (PyBytes_Check(text.get())) {
    text = Ref::Steal(PyUnicode_FromEncodedObject(text.get(), "utf-8", "strict"));
  }
  utf8 = text ? Ref::Steal(PyUnicode_AsUTF8String(text.get())) : Raised();
  if (!utf8) {
    return Caught(PyExc_UnicodeError) &&
           Fail(RDMAREG_INVALID, "%s is %A, which is not UTF-8 text", what, object);
  }
  const size_t length = PyBytes_Size(utf8.get());
  return std::strlen(PyBytes_AsString(utf8.get())) == length ||
         Fail(RDMAREG_INVALID, "%s contains a NUL character", what);
}

bool LoadMilliseconds(PyObject* object, const char* what, uint64_t& milliseconds) {
  const double seconds = PyFloat_AsDouble(object);
  if (PyErr_Occurred() && !Caught(PyExc_TypeError) && !Caught(PyExc_OverflowError)) return false;
  if (!(seconds >= 0)) {
    return Fail(RDMAREG_INVALID, "%s is %R; it must be a number of seconds", what, object);
  }
  milliseconds = std::ceil(std::min(seconds * 1000, 0x1p63));
  return true;
}

bool LoadBytes(PyObject* object, const char* what, Ref& bytes) {
  if (PyBytes_Check(object)) return bytes.Load(object);
  const Ref view = Ref::Steal(PyMemoryView_FromObject(object));
  if (!view) {
    return Caught(PyExc_TypeError) &&
           Fail(RDMAREG_INVALID, "%s must be bytes, not a %S", what, TypeName(object).get());
  }
  bytes = Ref::Steal(PyBytes_FromObject(view.get()));
  return static_cast<bool>(bytes);
}

bool LoadNumbers(PyObject* object, const char* what, std::vector<uint64_t>& numbers) {
  if (CopyUnsignedArray(object, numbers)) return true;
  const Ref items = PyObject_HasAttrString(object, "tolist")
                        ? Ref::Steal(PyObject_CallMethod(object, "tolist", nullptr))
                        : Ref::Share(object);
  const Ref tuple = items ? Ref::Steal(PySequence_Tuple(items.get())) : Raised();
  numbers.resize(tuple ? PyTuple_Size(tuple.get()) : 0);
  for (size_t i = 0; i < numbers.size() && !PyErr_Occurred(); ++i) {
    const Ref number = Ref::Steal(PyNumber_Index(PyTuple_GetItem(tuple.get(), i)));
    if (number) numbers[i] = PyLong_AsUnsignedLongLong(number.get());
  }
  if (!PyErr_Occurred()) return true;
  return (Caught(PyExc_TypeError) || Caught(PyExc_OverflowError)) &&
         Fail(RDMAREG_INVALID, "%s must be a flat list of integers from 0 to 2**64 - 1", what);
}

bool PageLengths::Load(PyObject* object) {
  // An array has `__index__` too, but only one of no dimensions has no length.
  uniform = PyIndex_Check(object) && (PyLong_Check(object) || PyObject_Length(object) < 0);
  PyErr_Clear();
  return uniform ? all.Load(object) : LoadNumbers(object, "length", each);
}

bool PageLengths::Match(size_t count, const char* what) const {
  return uniform || each.size() == count ||
         Fail(RDMAREG_INVALID, "%zu %s came with %zu lengths", count, what, each.size());
}

bool AddArguments(PyObject* module) {
  static PyMethodDef functions[] = {Bind<CheckUnsigned>("unsigned"),
                                    Bind<CheckBytes>("as_bytes"),
                                    Bind<CheckNumbers>("numbers"),
                                    {}};
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
