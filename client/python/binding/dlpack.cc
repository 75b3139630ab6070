// DLPack capsules. The structs are those of its ABI 1, since Debian's header is older than that.
#include "client/python/binding/client.h"

namespace rdmareg::python {
namespace {

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // In elements. Null means C order.
  uint64_t byte_offset;
};

struct LegacyTensor {
  static constexpr char kName[] = "dltensor";

  Tensor tensor;
  void* context;
  void (*deleter)(LegacyTensor*);
};

struct VersionedTensor {
  static constexpr char kName[] = "dltensor_versioned";

  uint32_t major = 1;
  uint32_t minor = 0;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

template <typename Managed>
Managed* Contents(PyObject* capsule) {
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
}

Ref FieldsOf(const Tensor& tensor, uint64_t flags) {
  const auto axes = [&](const int64_t* values) {
    return TupleOf(List(std::span(values, tensor.rank)));
  };
  return Tuple({reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset, axes(tensor.shape),
                tensor.strides != nullptr ? axes(tensor.strides) : None(), tensor.code, tensor.bits,
                tensor.lanes, flags});
}

Ref Read(Ref& capsule) {
  if (!PyCapsule_IsValid(capsule.get(), VersionedTensor::kName)) {
    const auto* const legacy = Contents<LegacyTensor>(capsule.get());
    return legacy != nullptr ? FieldsOf(legacy->tensor, 0) : Raised();
  }
  const auto* const versioned = Contents<VersionedTensor>(capsule.get());
  if (versioned->major != 1) {
    return Fail(RDMAREG_VERSION, "the object speaks DLPack %u, and we 1", versioned->major);
  }
  return FieldsOf(versioned->tensor, versioned->flags);
}

// What an exported tensor points into.
struct Context {
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  Ref owner;
};

template <typename Managed>
Ref Capsule(Managed fields, Context context) {
  fields.context = new Context(std::move(context));
  // A consumer may call this on any thread, and even after the interpreter has ended.
  fields.deleter = [](Managed* self) {
    if (Client::exiting) return;
    const PyGILState_STATE gil = PyGILState_Ensure();
    delete static_cast<Context*>(self->context);
    delete self;
    PyGILState_Release(gil);
  };
  auto* const managed = new Managed(fields);
  Ref capsule = Ref::Steal(PyCapsule_New(managed, Managed::kName, [](PyObject* self) {
    // A consumer renames the capsule, and calls the deleter itself.
    if (!PyCapsule_IsValid(self, Managed::kName)) return;
    Contents<Managed>(self)->deleter(Contents<Managed>(self));
  }));
  if (!capsule) managed->deleter(managed);
  return capsule;
}

struct Axis {
  bool Load(PyObject* number) {
    return (value = PyLong_AsLongLong(number)) != -1 || !PyErr_Occurred();
  }

  int64_t value = 0;
};

Ref Export(Pointer<>& first, Ref& device, Ref& type, Each<Axis>& shape, Each<Axis>& strides,
           Optional<Unsigned<uint64_t, "the flags">>& flags, Ref& owner) {
  Unsigned<int32_t, "the device"> device_type, device_id;
  Unsigned<uint8_t, "the type"> code, bits;
  Unsigned<uint16_t, "the lanes"> lanes;
  if (!Unpack(device.get(), device_type, device_id) || !Unpack(type.get(), code, bits, lanes)) {
    return Raised();
  }
  if (shape.size() != strides.size()) return Fail(RDMAREG_INVALID, "each axis needs a stride");
  Context context = {.owner = owner};
  for (const Axis& size : shape) context.shape.push_back(size.value);
  for (const Axis& step : strides) context.strides.push_back(step.value);
  const Tensor tensor = {.data = *first,
                         .device_type = *device_type,
                         .device_id = *device_id,
                         .rank = static_cast<int32_t>(shape.size()),
                         .code = *code,
                         .bits = *bits,
                         .lanes = *lanes,
                         .shape = context.shape.data(),
                         .strides = context.strides.data()};
  if (!flags.given) return Capsule(LegacyTensor{.tensor = tensor}, std::move(context));
  return Capsule(VersionedTensor{.flags = *flags, .tensor = tensor}, std::move(context));
}

}  // namespace

bool AddDlpack(PyObject* module) {
  static PyMethodDef functions[] = {Bind<Read>("dlpack_read"), Bind<Export>("dlpack_capsule"), {}};
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
