#ifndef RDMAREG_CLIENT_WIRE_EVENT_NOTIFIER_H_
#define RDMAREG_CLIENT_WIRE_EVENT_NOTIFIER_H_

#include <vector>

#include "client/support/fork.h"
#include "client/support/mutex.h"
#include "client/support/status.h"

namespace rdmareg::client {

// A client's event descriptor: readable while it has been signalled or a watched socket has input.
// Most programs never ask for it, so its two descriptors are made on first use. Thread-safe.
class EventNotifier {
 public:
  Result<int> fd();

  void Signal();
  void Clear();

  // Unwatch a socket before closing it.
  void Watch(int socket);
  void Unwatch(int socket);

 private:
  Mutex mutex_;
  bool signalled_ RDMAREG_GUARDED_BY(mutex_) = false;
  std::vector<int> watched_ RDMAREG_GUARDED_BY(mutex_);
  PrivateFd event_ RDMAREG_GUARDED_BY(mutex_);
  PrivateFd epoll_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_EVENT_NOTIFIER_H_
