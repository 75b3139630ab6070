#ifndef RDMAREG_CLIENT_WIRE_DOORBELL_H_
#define RDMAREG_CLIENT_WIRE_DOORBELL_H_

#include <mutex>
#include <vector>

#include "client/support/fork.h"
#include "client/support/status.h"

namespace rdmareg::client {

// A client's event descriptor: readable while it has been rung or a watched socket has input. Most
// programs never ask for it, so its two descriptors are made on first use. Thread-safe.
class Doorbell {
 public:
  Result<int> fd();

  void Ring();
  void Clear();

  // Unwatch a socket before closing it.
  void Watch(int socket);
  void Unwatch(int socket);

 private:
  std::mutex mutex_;  // Guards the rest.
  bool rung_ = false;
  std::vector<int> watched_;
  PrivateFd bell_;
  PrivateFd epoll_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_DOORBELL_H_
