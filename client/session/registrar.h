// The ways in which a client obtains leases: from the cache where it can, and the rest in few round
// trips to the daemon.
#ifndef RDMAREG_CLIENT_SESSION_REGISTRAR_H_
#define RDMAREG_CLIENT_SESSION_REGISTRAR_H_

#include <cstdint>
#include <memory>
#include <span>

#include "client/session/client.h"

namespace rdmareg::client {

// A range to register: of `buffer` if that is set, else at `address`, else of `fd`.
struct BatchItem {
  std::shared_ptr<Buffer> buffer;
  uintptr_t address = 0;
  int fd = -1;
  uint64_t offset = 0;
  uint64_t length = 0;
  const RegisterOptions* options = nullptr;

  Result<Lease*> result = Status();
};

// Fills in each item's result.
void RegisterBatch(Client& client, std::span<BatchItem> items);
Result<Lease*> Register(Client& client, BatchItem item);
// Fails as not found where Register would have to call the daemon.
Result<Lease*> Lookup(Client& client, const BatchItem& item);

Result<Lease*> Allocate(Client& client, uint64_t length, const RegisterOptions& options);
// Registers the start of a buffer that the caller made. If its `lookup` allows, addresses in it can
// be registered until this lease is released.
Result<Lease*> RegisterBuffer(Client& client, std::shared_ptr<Buffer> buffer, uint64_t length,
                              const RegisterOptions& options);
// The same for keys that came with a name. Without `renew`, a reconnect leaves the lease stale.
Lease* AdoptNamed(Client& client, Keys keys, std::shared_ptr<Buffer> buffer, uint32_t flags,
                  Renewal renew);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_SESSION_REGISTRAR_H_
