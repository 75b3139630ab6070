// The objects behind the C handles. A forked child never enters or frees those of its parent.
#ifndef RDMAREG_CLIENT_ABI_HANDLES_H_
#define RDMAREG_CLIENT_ABI_HANDLES_H_

#include <memory>

#include "client/abi/guard.h"
#include "client/names/watches.h"
#include "client/peer/service.h"
#include "client/session/client.h"
#include "client/support/fork.h"
#include "client/transfer/transfers.h"

// Owns a client's layers, and decides the order in which they close.
struct rdmareg_client final : rdmareg::client::Client {
  using Client::Client;

  // Peers stop first, or they would repair what closes next. Then come the operations, because the
  // NIC does not let go of memory that one still uses. The session then releases its leases and
  // closes its connection, verbs contexts and descriptors.
  rdmareg::client::Status Close() {
    peers.EndMembers();
    rdmareg::client::Status outcome = transfers.Close();
    outcome.Update(Disconnect());
    peers.AwaitThreads();
    return outcome;
  }

  rdmareg::client::Status RenewRequests(rdmareg::client::Connection& connection) override {
    return watches.Renew(connection);
  }

  rdmareg::client::names::Watches watches;
  rdmareg::client::Transfers transfers{*this};
  rdmareg::client::peer::Service peers{*this, transfers};
  std::shared_ptr<rdmareg_client>
      self;  // The program's reference. Leases and endpoints have others.
};

struct rdmareg_queue {
  std::shared_ptr<rdmareg::client::Queue> object;
  rdmareg::client::ForkStamp stamp;
};

struct rdmareg_endpoint {
  std::shared_ptr<rdmareg::client::Endpoint> object;
  rdmareg::client::ForkStamp stamp;
};

struct rdmareg_remote : rdmareg::client::Remote {
  using Remote::Remote;
};

struct rdmareg_memory_hold {
  std::shared_ptr<const rdmareg::client::Buffer> buffer;
  rdmareg::client::ForkStamp stamp;
};

namespace rdmareg::client {

// These refuse NULL and the handles of a parent process.
inline Result<rdmareg_client*> Unwrap(rdmareg_client* handle) {
  RDMAREG_TRY(NotNull(handle, "client"));
  RDMAREG_TRY(handle->stamp().Check());
  return handle;
}

inline Result<Lease*> Unwrap(const rdmareg_lease* handle) {
  RDMAREG_TRY(NotNull(handle, "lease"));
  auto* const lease = reinterpret_cast<Lease*>(const_cast<rdmareg_lease*>(handle));
  if (lease->released()) return Fail(Reason::kInvalid, "the lease has been released already");
  RDMAREG_TRY(lease->owner().stamp().Check());
  return lease;
}

inline Result<Queue*> Unwrap(rdmareg_queue* handle) {
  RDMAREG_TRY(NotNull(handle, "queue"));
  RDMAREG_TRY(handle->stamp.Check());
  return handle->object.get();
}

inline Result<Endpoint*> Unwrap(rdmareg_endpoint* handle) {
  RDMAREG_TRY(NotNull(handle, "endpoint"));
  RDMAREG_TRY(handle->stamp.Check());
  return handle->object.get();
}

// For the calls of a cache hit: NULL where Unwrap would fail.
[[gnu::always_inline]] inline Lease* Usable(const rdmareg_lease* handle) {
  auto* const lease = reinterpret_cast<Lease*>(const_cast<rdmareg_lease*>(handle));
  return lease == nullptr || lease->released() || lease->owner().stamp().forked() ? nullptr : lease;
}

inline rdmareg_lease* Wrap(Lease* lease) { return reinterpret_cast<rdmareg_lease*>(lease); }

// Guards `body`, which takes the object behind the handle.
template <typename Handle, typename Body>
rdmareg_reason With(Handle* handle, Body body) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(auto* const object, Unwrap(handle));
    return body(*object);
  });
}

// The same for a body that obtains a lease for the program.
template <typename Handle, typename Body>
[[gnu::noinline]] rdmareg_reason GiveLease(Handle* handle, rdmareg_lease** lease, Body body) {
  if (lease != nullptr) *lease = nullptr;
  return With(handle, [&](auto& object) -> Status {
    RDMAREG_TRY(NotNull(lease, "lease"));
    RDMAREG_ASSIGN(Lease* const obtained, body(object));
    *lease = Wrap(obtained);
    return {};
  });
}

// The same for a body that takes the client's connection.
template <typename Body>
rdmareg_reason WithConnection(rdmareg_client* handle, Body body) {
  return With(handle, [&](Client& client) -> Status {
    RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
    return body(*connection);
  });
}

// Refuses a list of pages that lacks a part, other than its lease.
Status CheckPages(const rdmareg_pages& pages);

// Hands over a serial form, as rdmareg_address_serialize does.
Status CopyOut(const std::string& form, void* bytes, size_t capacity, size_t* length);

// NULL gives the defaults.
Result<RegisterOptions> ReadOptions(const rdmareg_register_options* options);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_ABI_HANDLES_H_
