// The transfer layer: completion queues, endpoints, and the operations in their rings.
//
// Its locks, in the order in which they may be taken:
//   1. Endpoint::control_, which is held across a call to the daemon.
//   2. Queue::mutex_, which guards a queue and the rings of its endpoints. Under it, only the
//      connection's own locks are taken, to learn why it has ended.
// Transfers::mutex_ is held with no other. No lock but the first is held during a wait, a copy or
// a release, and that is how a post and a poll can promise never to block.
#ifndef RDMAREG_CLIENT_TRANSFER_TRANSFERS_H_
#define RDMAREG_CLIENT_TRANSFER_TRANSFERS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "client/session/client.h"
#include "client/support/mutex.h"
#include "client/transfer/endpoint.h"
#include "client/transfer/queue.h"

namespace rdmareg::client {

// Makes a client's queues and endpoints, and keeps track of them without owning them. Thread-safe.
class Transfers {
 public:
  explicit Transfers(Client& client) : client_(client) {}

  Result<std::shared_ptr<Queue>> CreateQueue(uint32_t entries);
  // `near` and `queue` stand for the handles in `options`, and may be null.
  Result<std::shared_ptr<Endpoint>> CreateEndpoint(rdmareg_endpoint_options options,
                                                   const Lease* near, std::shared_ptr<Queue> queue);
  // Takes over an endpoint that is kept under a name.
  Result<std::shared_ptr<Endpoint>> ResumeEndpoint(const char* name, uint64_t id);

  // Unpins the leases of the operations that have ended, though nobody has polled for them.
  void Collect();

  // The first step of closing a client. Afterwards the NIC has none of its operations, so its
  // leases can be released, and whoever was waiting has woken. If the daemon does not answer, this
  // takes one timeout, and the operations end with a warning.
  Status Close();

 private:
  template <typename T>
  using List = std::vector<std::weak_ptr<T>>;

  template <typename T>
  Result<std::shared_ptr<T>> Track(Result<std::shared_ptr<T>> made, List<T> Transfers::*list);
  template <typename T>
  std::vector<std::shared_ptr<T>> Alive(List<T> Transfers::*list);

  Client& client_;
  Mutex mutex_;
  bool closed_ RDMAREG_GUARDED_BY(mutex_) = false;
  List<Queue> queues_ RDMAREG_GUARDED_BY(mutex_);
  List<Endpoint> endpoints_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_TRANSFERS_H_
