// The object behind rdmareg_client. Thread-safe. It lasts across reconnects, and until the
// program has closed it and released its last lease.
#ifndef RDMAREG_CLIENT_CLIENT_H_
#define RDMAREG_CLIENT_CLIENT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "client/cache/buffer.h"
#include "client/cache/keys.h"
#include "client/cache/lease.h"
#include "client/cache/request.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "client/wire/connection.h"

namespace rdmareg::client {

struct Event {
  uint32_t kind = 0;  // RDMAREG_EVENT_*
  uint32_t port = 0;
  uint64_t id = 0;
  std::string device;
  std::string message;
};

// State that another part of the library keeps for each client. The client calls it under no lock.
class Extension {
 public:
  virtual ~Extension() = default;
  // Before the program sees the event. Those of kind DISCONNECTED and RECONNECTED come here too,
  // the latter before any lease is registered again.
  virtual void OnEvent(const Event& event) {}
  // A release has found its lease pinned. Unpin whatever has finished by now, without waiting.
  virtual void OnBusy() {}
  // The program is closing the client, whose connection is still open. Let go of the client here.
  virtual void OnClose() {}
};

// Obtains a lease again on a new connection.
using Renewal = std::function<Result<Keys>(Connection&)>;

class Client : public std::enable_shared_from_this<Client> {
 public:
  // The current connection, or why there is none.
  Result<std::shared_ptr<Connection>> connection();

  // What rdmareg_register does.
  Result<Lease*> Register(const void* pointer, uint64_t length, const Request& request);

  // Registers a range of a buffer that the caller made. If its `lookup` allows, addresses in it
  // are found without ResolvePointer until this lease is released.
  Result<Lease*> RegisterBuffer(std::shared_ptr<Buffer> buffer, uint64_t offset, uint64_t length,
                                const Request& request);

  // Wraps a lease that some other call on `connection` returned, and that covers `buffer` from its
  // start. Addresses are found as for RegisterBuffer. Without `renew`, a reconnect leaves it stale.
  Lease* Adopt(const Connection& connection, Keys keys, std::shared_ptr<Buffer> buffer,
               Renewal renew);

  // Frees `lease`, unless the result is busy, which with `defer` it never is.
  static Status Release(Lease* lease, bool defer);

  // Stops keeping released leases.
  Status Flush();

  // Fetches the daemon's events now, for the extensions and for the program's process_events.
  Status FetchEvents();

  // This client's T, an Extension, made as T(Client&) on first use. That must not call the client.
  template <typename T>
  T& extension() {
    static constexpr char kKey = 0;
    return static_cast<T&>(FindExtension(&kKey, [](Client& client) -> std::unique_ptr<Extension> {
      return std::make_unique<T>(client);
    }));
  }

  const ForkStamp& stamp() const { return stamp_; }

 private:
  Extension& FindExtension(const void* key, std::unique_ptr<Extension> (*make)(Client&));

  ForkStamp stamp_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CLIENT_H_
