// Turns a C++ function into a Python one. Each parameter's type checks and converts its argument
// in `Load`, and gives the value for C as `*argument`. Nothing is truncated or wrapped.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_ARGUMENTS_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_ARGUMENTS_H_

#include "client/python/binding/call.h"
// Python's header must come before any other.
#include <algorithm>
#include <limits>
#include <string_view>
#include <tuple>

namespace rdmareg::python {

// What an error message calls an argument.
template <size_t kSize>
struct What {
  constexpr What(const char (&words)[kSize]) { std::copy_n(words, kSize, text); }
  char text[kSize];
};

bool LoadUnsigned(PyObject* object, const char* what, int bits, rdmareg_reason reason,
                  uint64_t& value);
bool LoadText(PyObject* object, const char* what, Ref& utf8);
bool LoadMilliseconds(PyObject* object, const char* what, uint64_t& milliseconds);

template <typename T, What kWhat, rdmareg_reason kReason = RDMAREG_RANGE>
class Unsigned {
 public:
  bool Load(PyObject* object) {
    return LoadUnsigned(object, kWhat.text, std::numeric_limits<T>::digits, kReason, value_);
  }
  T operator*() const { return static_cast<T>(value_); }

 private:
  uint64_t value_ = 0;
};

using Offset = Unsigned<uint64_t, "the offset">;
using Length = Unsigned<size_t, "the length">;
using Gpu = Unsigned<int32_t, "the GPU's number", RDMAREG_NOT_FOUND>;

// An address, or null for None.
template <What kWhat = "the pointer">
class Pointer {
 public:
  bool Load(PyObject* object) { return object == Py_None || address_.Load(object); }
  void* operator*() const { return reinterpret_cast<void*>(*address_); }

 private:
  Unsigned<uintptr_t, kWhat, RDMAREG_INVALID> address_;
};

using Stream = Pointer<"the stream">;
using Event = Pointer<"the event">;

class Flag {
 public:
  bool Load(PyObject* object) { return (truth_ = PyObject_IsTrue(object)) >= 0; }
  bool operator*() const { return truth_ > 0; }
  uint32_t As(uint32_t bit) const { return **this ? bit : 0; }

 private:
  int truth_ = 0;
};

// UTF-8 with no NUL, or null for None.
template <What kWhat>
class Text {
 public:
  bool Load(PyObject* object) {
    if (object == Py_None) return true;
    if (!LoadText(object, kWhat.text, utf8_)) return false;
    text_ = PyBytes_AsString(utf8_.get());
    return true;
  }
  const char* operator*() const { return text_; }

 private:
  Ref utf8_;
  const char* text_ = nullptr;
};

using DeviceName = Text<"the device's name">;

// The one check of time arguments: seconds, which are rounded up to milliseconds, or None.
template <What kWhat>
class Time {
 public:
  bool Load(PyObject* object) {
    given_ = object != Py_None;
    return !given_ || LoadMilliseconds(object, kWhat.text, milliseconds_);
  }
  bool zero() const { return given_ && milliseconds_ == 0; }
  // For C, where 0 means the default.
  uint64_t milliseconds() const { return zero() ? 1 : milliseconds_; }
  // The same in 32 bits, which hold 49 days.
  uint32_t operator*() const { return std::min<uint64_t>(milliseconds(), UINT32_MAX); }

  // For a wait that can be repeated, and so can last longer than that.
  rdmareg_reason Spend(auto wait) const {
    for (uint64_t left = milliseconds();; left -= UINT32_MAX) {
      const rdmareg_reason reason = wait(std::min<uint64_t>(left, UINT32_MAX));
      if (reason != RDMAREG_TIMEOUT || left <= UINT32_MAX) return reason;
    }
  }

 private:
  bool given_ = false;
  uint64_t milliseconds_ = 0;
};

using Timeout = Time<"timeout">;

// An argument that may be None, and is then 0 or null for C.
template <typename Argument>
struct Optional {
  bool Load(PyObject* object) { return !(given = object != Py_None) || value.Load(object); }
  auto operator*() const { return given ? *value : decltype(*value){}; }

  bool given = false;
  Argument value;
};

bool LoadBytes(PyObject* object, const char* what, Ref& bytes);

// The bytes of any buffer, copied unless they are immutable.
template <What kWhat>
class Bytes {
 public:
  bool Load(PyObject* object) { return LoadBytes(object, kWhat.text, bytes_); }
  const char* operator*() const { return PyBytes_AsString(bytes_.get()); }
  size_t size() const { return bytes_ ? PyBytes_Size(bytes_.get()) : 0; }

 private:
  Ref bytes_;
};

// Any iterable of such arguments.
template <typename Argument>
struct Each : std::vector<Argument> {
  bool Load(PyObject* object) {
    source = Ref::Steal(PySequence_Tuple(object));
    if (!source) return false;
    this->resize(PyTuple_Size(source.get()));
    for (size_t i = 0; i < this->size(); ++i) {
      if (!(*this)[i].Load(PyTuple_GetItem(source.get(), i))) return false;
    }
    return true;
  }

  Ref source;  // As a tuple.
};

// Offsets or sizes, from a sequence or an array.
bool LoadNumbers(PyObject* object, const char* what, std::vector<uint64_t>& numbers);

// The lengths of pages: one for all of them, or one for each.
struct PageLengths {
  bool Load(PyObject* object);
  // Checks that there is one for each of `count` offsets, which the program calls `what`.
  bool Match(size_t count, const char* what) const;

  bool uniform = false;
  Length all;
  std::vector<uint64_t> each;
};

// Loads the items of a tuple, or of another sequence.
bool Unpack(PyObject* sequence, auto&... arguments) {
  const Ref tuple = Ref::Steal(PySequence_Tuple(sequence));
  if (!tuple) return false;
  if (const size_t size = PyTuple_Size(tuple.get()); size != sizeof...(arguments)) {
    return Fail(RDMAREG_INVALID, "expected %zu values, not %zu", sizeof...(arguments), size);
  }
  [[maybe_unused]] Py_ssize_t index = 0;
  return (arguments.Load(PyTuple_GetItem(tuple.get(), index++)) && ...);
}

// Calls `load(name, value)` for each item of a dict of keyword arguments.
bool ForKeywords(const Ref& keywords, auto load) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(keywords.get(), &position, &key, &value);) {
    Ref name;
    if (!LoadText(key, "a keyword", name) || !load(PyBytes_AsString(name.get()), value)) {
      return false;
    }
  }
  return true;
}

// Drops the objects that collected leases no longer keep. It ends each call; see lease.cc.
void DropReleasedOwners();

template <typename Result, typename... Parameters>
Ref Invoke(Result (*function)(Parameters...), PyObject* arguments) {
  std::tuple<std::remove_cvref_t<Parameters>...> values;
  if (!std::apply([&](auto&... each) { return Unpack(arguments, each...); }, values)) return {};
  if constexpr (std::is_same_v<Result, bool>) {
    return std::apply(function, values) ? None() : Raised();
  } else {
    return std::apply(function, values);
  }
}

// `kFunction` returns a Ref, or a bool if Python is to get None.
template <auto kFunction>
constexpr PyMethodDef Bind(const char* name) {
  return {name,
          [](PyObject*, PyObject* arguments) {
            Ref result = Invoke(kFunction, arguments);
            DropReleasedOwners();
            return result.release();
          },
          METH_VARARGS};
}

// For a C function that has no result but its reason, and takes these arguments as they are.
template <auto kFunction, typename... Arguments>
bool Forward(Arguments&... arguments) {
  return Call(kFunction, *arguments...);
}

// Each topic's file adds its types and functions to the module.
bool AddArguments(PyObject* module);
bool AddBuffers(PyObject* module);
bool AddClients(PyObject* module);
bool AddDlpack(PyObject* module);
bool AddEndpoints(PyObject* module);
bool AddGpus(PyObject* module);
bool AddLeases(PyObject* module);
bool AddNames(PyObject* module);
bool AddPeers(PyObject* module);
bool AddPool(PyObject* module);
bool AddPulls(PyObject* module);
bool AddQueues(PyObject* module);
bool AddRegistration(PyObject* module);
bool AddRemotes(PyObject* module);
bool AddUpdates(PyObject* module);

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_ARGUMENTS_H_
