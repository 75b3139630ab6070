// Python objects as C++ sees them: owned references, values, errors and our own types.
//
// Everything here needs the GIL. A null Ref or `false` means that a Python exception is set.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_OBJECT_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_OBJECT_H_

#include "third_party/python.h"
// Python's header must come before any other.
#include <rdmareg.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <new>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

namespace rdmareg::python {

// What a function returns once it has set an exception, whether its result is a Ref or a bool.
struct Raised {
  operator bool() const { return false; }
};

// An owned reference.
class Ref {
 public:
  Ref() = default;
  Ref(Raised) {}
  Ref(const Ref& other) : object_(other.object_) { Py_XINCREF(object_); }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref Steal(PyObject* object) {
    Ref ref;
    ref.object_ = object;
    return ref;
  }
  static Ref Share(PyObject* object) {
    Py_XINCREF(object);
    return Steal(object);
  }

  explicit operator bool() const { return object_ != nullptr; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

  // As an argument, it takes any object.
  bool Load(PyObject* object) { return static_cast<bool>(*this = Share(object)); }

 private:
  PyObject* object_ = nullptr;
};

// Values

inline Ref None() { return Ref::Share(Py_None); }

// The Python value of a C one.
struct Value : Ref {
  Value(Ref ref) : Ref(std::move(ref)) {}
  Value(bool truth) : Ref(Share(truth ? Py_True : Py_False)) {}
  Value(std::signed_integral auto number) : Ref(Steal(PyLong_FromLongLong(number))) {}
  Value(std::unsigned_integral auto number) : Ref(Steal(PyLong_FromUnsignedLongLong(number))) {}
  Value(double number) : Ref(Steal(PyFloat_FromDouble(number))) {}
  Value(const void* address) : Value(reinterpret_cast<uintptr_t>(address)) {}
  Value(const char* text);
};

inline Ref ValueIf(bool known, Value value) { return known ? Ref(std::move(value)) : None(); }
Ref BytesOf(const void* data, size_t length);
Ref Tuple(std::initializer_list<Value> items);

Ref List(const auto& items, auto convert) {
  Ref list = Ref::Steal(PyList_New(0));
  for (const auto& item : items) {
    const Value value = convert(item);
    if (!list || !value || PyList_Append(list.get(), value.get()) != 0) return Raised();
  }
  return list;
}
Ref List(const auto& items) {
  return List(items, [](const auto& item) { return item; });
}
Ref TupleOf(const Ref& list);
Ref DictOf(const Ref& list_of_pairs);

using Fields = std::initializer_list<std::pair<const char*, Value>>;
Ref Dict(Fields fields);
// A class of the package, such as "Port" or "gpu.Info". It is null if an exception is set already.
Ref PublicClass(const char* name);
// An instance of one. These run Python code.
Ref Make(const char* name, Fields fields);
Ref Make(const char* name, const Ref& arguments);

// The name of a C enumerator, or "unknown" for one from a newer daemon or peer.
const char* NameOf(uint32_t value, std::initializer_list<std::pair<uint32_t, const char*>> names);

// Errors

// An rdmareg.Error, or None for RDMAREG_OK.
Ref ErrorOf(rdmareg_reason reason, const char* message);
// Raises rdmareg.Error. The format is that of PyUnicode_FromFormat.
Raised Fail(rdmareg_reason reason, const char* format, ...);
// The name of an object's type, for "%S".
Ref TypeName(PyObject* object);

// Our types

// What a T's `Traverse` calls with each reference that it owns.
using Visitor = std::function<void(const Ref&)>;

// A Python object whose state is a T. A T has a `kName`. If it can be part of a cycle it has a
// `Traverse`, and if it must act before the collector breaks the cycle, a `Finalize`.
template <typename T>
class Handle : public Ref {
 public:
  using Ref::Ref;

  static Handle New() {
    Handle handle;
    handle.Ref::operator=(Steal(PyType_GenericAlloc(type_, 0)));
    if (handle) new (&StateOf(handle.get())) T();
    return handle;
  }
  // For an object that is known to be of this type.
  static Handle Of(PyObject* object) {
    Handle handle;
    handle.Ref::Load(object);
    return handle;
  }

  T* operator->() const { return &StateOf(get()); }
  // The C handle.
  auto operator*() const { return StateOf(get()).raw; }

  // As an argument, it also takes the public object that has it as `_handle`.
  bool Load(PyObject* object) {
    static PyObject* const attribute = PyUnicode_InternFromString("_handle");
    Ref::operator=(Py_TYPE(object) == type_ ? Share(object)
                                            : Steal(PyObject_GetAttr(object, attribute)));
    if (get() != nullptr && Py_TYPE(get()) == type_) return true;
    Ref::operator=({});
    PyErr_Clear();
    return Fail(RDMAREG_INVALID, "expected an rdmareg.%s, not a %S", T::kName + sizeof kModule,
                TypeName(object).get());
  }

  // A read-only attribute, whose value is a member of T or what one returns.
  template <auto kMember>
  static PyGetSetDef Attribute(const char* name) {
    return {name, [](PyObject* self, void*) {
              if constexpr (std::is_member_function_pointer_v<decltype(kMember)>) {
                return Value((StateOf(self).*kMember)()).release();
              } else {
                return Value(StateOf(self).*kMember).release();
              }
            }};
  }

  // Creates the type. `attributes` must last, and end with an empty one.
  static bool Define(PyGetSetDef* attributes = nullptr, std::vector<PyType_Slot> slots = {}) {
    const auto add = [&](int slot, auto* function) {
      slots.push_back({slot, reinterpret_cast<void*>(function)});
    };
    add(Py_tp_new, &Refuse);
    add(Py_tp_dealloc, &Deallocate);
    if (attributes != nullptr) add(Py_tp_getset, attributes);
    if constexpr (kCollected) add(Py_tp_traverse, &Traverse);
    if constexpr (kFinalized) add(Py_tp_finalize, &Finalize);
    slots.push_back({});
    PyType_Spec spec = {T::kName, sizeof(Instance), 0,
                        Py_TPFLAGS_DEFAULT | (kCollected ? Py_TPFLAGS_HAVE_GC : 0), slots.data()};
    type_ = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    return type_ != nullptr;
  }

 private:
  static constexpr char kModule[] = "rdmareg._native";
  static constexpr bool kCollected = requires { &T::Traverse; };
  static constexpr bool kFinalized = requires { &T::Finalize; };

  struct Instance {
    PyObject head;
    T state;
  };
  static T& StateOf(PyObject* object) { return reinterpret_cast<Instance*>(object)->state; }

  static PyObject* Refuse(PyTypeObject*, PyObject*, PyObject*) {
    return PyErr_Format(PyExc_TypeError, "only rdmareg makes a %s", T::kName);
  }
  static void Finalize(PyObject* self) { StateOf(self).Finalize(); }
  static int Traverse(PyObject* self, visitproc visit, void* context) {
    int result = 0;
    StateOf(self).Traverse([&](const Ref& ref) {
      if (ref && result == 0) result = visit(ref.get(), context);
    });
    return result;
  }
  static void Deallocate(PyObject* self) {
    if constexpr (kCollected) PyObject_GC_UnTrack(self);
    StateOf(self).~T();
    (kCollected ? PyObject_GC_Del : PyObject_Free)(self);
    Py_DECREF(reinterpret_cast<PyObject*>(type_));
  }

  static inline PyTypeObject* type_ = nullptr;
};

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_OBJECT_H_
