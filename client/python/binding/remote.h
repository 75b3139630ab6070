// What peers exchange: addresses and remote descriptors.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_REMOTE_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_REMOTE_H_

#include "client/python/binding/arguments.h"

namespace rdmareg::python {

// "rc" or "uc".
class Transport {
 public:
  bool Load(PyObject* object);
  uint32_t operator*() const { return value_; }

 private:
  uint32_t value_ = RDMAREG_RC;
};

// An address crosses as a tuple of the fields of rdmareg.Address, with the GID as bytes.
class Address {
 public:
  bool Load(PyObject* fields);
  const rdmareg_address* operator*() const { return &raw_; }
  static Ref FieldsOf(const rdmareg_address& address);

 private:
  rdmareg_address raw_ = {};
};

struct Remote {
  static constexpr char kName[] = "rdmareg._native.Remote";
  ~Remote() { rdmareg_remote_free(raw); }

  rdmareg_remote* raw = nullptr;
};

// `function` is one like rdmareg_address_serialize.
Ref SerializeWith(auto function, const auto* value) {
  size_t length = 0;
  if (!Check(function(value, nullptr, 0, &length))) return Raised();
  std::vector<char> bytes(length);
  if (!Check(function(value, bytes.data(), bytes.size(), &length))) return Raised();
  return BytesOf(bytes.data(), length);
}

Ref Serialize(const rdmareg_remote* remote);

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_REMOTE_H_
