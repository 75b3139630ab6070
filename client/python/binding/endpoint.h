// Endpoints.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_ENDPOINT_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_ENDPOINT_H_

#include "client/python/binding/queue.h"

namespace rdmareg::python {

// The handle is valid for this object's whole life, so `close` cannot take it from another thread.
struct Endpoint {
  static constexpr char kName[] = "rdmareg._native.Endpoint";
  ~Endpoint();
  void Traverse(const Visitor& visit) const;

  // Makes one with a C function, whose last parameter receives the handle. `queue` is null unless
  // it is a shared one.
  static Ref Acquire(const Handle<Client>& client, const Handle<Queue>& queue, auto function,
                     auto... arguments) {
    auto endpoint = Handle<Endpoint>::New();
    if (!endpoint || !(endpoint->queue = queue ? queue : Queue::Empty(client)) ||
        !Call(function, arguments..., &endpoint->raw) || !endpoint->Filled()) {
      return Raised();
    }
    return endpoint;
  }
  bool Filled();

  rdmareg_endpoint* raw = nullptr;
  Handle<Queue> queue;
  uint64_t id = 0;
  const char* device = nullptr;
  std::vector<Handle<Record>> unsignalled;  // Since the last signalled operation.
};

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_ENDPOINT_H_
