// Leases on named buffers: what the C functions of these names do, once their arguments are
// checked.
#ifndef RDMAREG_CLIENT_NAMES_NAMES_H_
#define RDMAREG_CLIENT_NAMES_NAMES_H_

#include <cstdint>
#include <string>

#include "client/gpu/stream.h"
#include "client/names/leases.h"
#include "client/names/part.h"
#include "client/session/client.h"
#include "client/wire/names.h"

namespace rdmareg::client::names {

// `gpu` is a UUID, or NULL for host memory or, in Open, for the memory's own GPU.
Result<Lease*> Create(Client& client, const std::string& name, uint64_t length, const char* gpu,
                      const NameOptions& options);
Result<Lease*> AddPart(const Lease& draft, uint64_t length, const char* gpu);
Status Commit(const Lease& draft, gpu::PendingWork work, Deadline deadline);
Result<Lease*> Share(Client& client, const std::string& name, const void* pointer, uint64_t length,
                     const NameOptions& options);
Result<Lease*> Open(Client& client, const std::string& name, const char* gpu,
                    const OpenOptions& options);
// Opens every part of one version, in order.
Status OpenAll(Client& client, const std::string& name, OpenOptions options, Leases& parts);

Result<const Named*> NameOf(const Lease& lease);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_NAMES_H_
