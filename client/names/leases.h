// What the C functions of these names do. Their options have been read with ReadSized.
#ifndef RDMAREG_CLIENT_NAMES_LEASES_H_
#define RDMAREG_CLIENT_NAMES_LEASES_H_

#include <cstdint>

#include "client/client.h"
#include "client/names/memory.h"
#include "rdmareg/names.h"

namespace rdmareg::client::names {

Result<Lease*> Create(Client& client, const char* name, uint64_t length,
                      const rdmareg_name_options& options);
Result<Lease*> AddPart(const Lease& draft, uint64_t length, const char* gpu);
Status Commit(const Lease& draft, const rdmareg_commit_options& options);
Result<Lease*> Share(Client& client, const char* name, const void* pointer, uint64_t length,
                     const rdmareg_name_options& options);
Result<Lease*> Open(Client& client, const char* name, const rdmareg_open_options& options);

Result<const Named*> NameOf(const Lease& lease);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_LEASES_H_
