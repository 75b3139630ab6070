// Leases. A lease's handle is freed by its release, so each call that uses it without the GIL is
// counted on it. All of that state is guarded by the GIL.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_LEASE_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_LEASE_H_

#include "client/python/binding/client.h"

namespace rdmareg::python {

struct Lease {
  static constexpr char kName[] = "rdmareg._native.Lease";
  ~Lease() { Finalize(); }
  void Traverse(const Visitor& visit) const { visit(owner); }
  // Releases it without waiting. The owner lives on until the NIC has let go.
  void Finalize();

  // A lease that has no handle yet. `owner` is what keeps the memory allocated, or None.
  static Handle<Lease> Empty(const Handle<Client>& client, const Ref& owner);
  // Call this once the library has filled in `raw`.
  void Filled();

  // Makes a lease with a C function, whose last parameter receives the handle.
  static Ref Acquire(const Handle<Client>& client, const Ref& owner, auto function,
                     auto... arguments) {
    Handle<Lease> lease = Empty(client, owner);
    if (!lease || !lease->Acquired(Try(function, arguments..., &lease->raw))) return Raised();
    return lease;
  }
  bool Acquired(rdmareg_reason reason);

  bool released() const { return raw == nullptr; }
  bool inherited() const { return birth.inherited(); }

  rdmareg_lease* raw = nullptr;
  Handle<Client> client;
  Ref owner;
  uint64_t length = 0;
  Birth birth;
  rdmareg_reason unconfirmed = RDMAREG_OK;  // How the release that freed it failed.
  int readers = 0;                          // Calls that a release waits for.
  int borrowers = 0;           // Calls that may wait long, and so make a release "busy".
  unsigned long releaser = 0;  // The thread that is releasing it, which the others wait for.
};

// An argument that keeps a live lease from being released for the length of the call.
template <int Lease::*kCount>
class LeaseUse {
 public:
  LeaseUse() = default;
  LeaseUse(LeaseUse&&) noexcept = default;
  ~LeaseUse();

  bool Load(PyObject* object);
  rdmareg_lease* operator*() const { return *lease_; }
  Lease* operator->() const { return lease_.operator->(); }

 private:
  Handle<Lease> lease_;
};

using ReadLease = LeaseUse<&Lease::readers>;
using BorrowedLease = LeaseUse<&Lease::borrowers>;

// Keeps a lease's memory mapped, even after its release.
struct MemoryHold : Owned<rdmareg_memory_hold, rdmareg_memory_hold_free> {
  static constexpr char kName[] = "rdmareg._native.MemoryHold";
};

// Remote access, from the letters "r", "w" and "a".
class Access {
 public:
  bool Load(PyObject* object);
  uint32_t operator*() const { return bits_; }
  static Ref Letters(uint32_t bits);

 private:
  uint32_t bits_ = 0;
};

// One NIC's name or several.
class Devices {
 public:
  bool Load(PyObject* object);
  const char* const* operator*() const { return pointers_.data(); }
  size_t size() const { return pointers_.size(); }

 private:
  Each<DeviceName> names_;
  std::vector<const char*> pointers_;
};

// The keyword arguments of `register` and its like.
struct RegisterOptions {
  static constexpr char kName[] = "rdmareg._native.RegisterOptions";
  bool remote_write() const;
  bool may_stage_for_peers() const;

  rdmareg_register_options raw = {};
  Devices devices;
  Text<"the label"> label;
};

const char* PathName(uint32_t path);
Ref SegmentOf(const rdmareg_segment& segment);

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_LEASE_H_
