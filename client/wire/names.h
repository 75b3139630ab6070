// The calls of the Names service. Each blocks for the daemon. Names must have been checked.
#ifndef RDMAREG_CLIENT_WIRE_NAMES_H_
#define RDMAREG_CLIENT_WIRE_NAMES_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/wire/connection.h"
#include "client/wire/keys.h"
#include "client/wire/registry.h"
#include "rdmareg/names.h"

namespace rdmareg::client {

// These two mirror the messages NamePart and Name.
struct NamePart {
  uint32_t kind() const {
    if (gpu.empty()) return RDMAREG_PART_HOST;
    return ipc_handle.empty() ? RDMAREG_PART_GPU : RDMAREG_PART_IPC;
  }

  uint64_t length = 0;
  std::string gpu;
  std::string pci_address;
  uint64_t allocation_bytes = 0;
  uint64_t offset = 0;
  std::string ipc_handle;
  uint64_t ipc_offset = 0;
};

struct NameInfo {
  std::string name;
  uint64_t version = 0;
  std::string metadata;
  uint64_t ttl_ms = 0;
  Access access = 0;
  bool relaxed_ordering = false;
  std::vector<std::string> devices;
  std::vector<NamePart> parts;
  uint64_t age_ms = 0;
  uint64_t leases = 0;
  uint64_t expires_in_ms = 0;
  bool stored = false;
  std::vector<uint64_t> endpoints;
  uint64_t revision = 0;
  uint32_t state = RDMAREG_NAME_WHOLE;
  bool held = false;
};

// A lease on one part of a name.
struct NameLease {
  const NamePart& part() const { return info.parts[part_number]; }

  NameInfo info;
  uint32_t part_number = 0;
  Keys keys;
  // From OpenName. Only a VMM allocation has the second.
  PrivateFd buffer;
  PrivateFd shareable;
};

struct NameOptions {
  RegisterOptions keys;  // Its access, ordering and devices.
  std::string metadata;
  uint64_t ttl_ms = 0;
  bool replace = false;
  uint64_t revision = 0;
};

// Fails as CreateName would, for what can be told before the memory has been allocated.
Status CheckName(Connection& connection, const std::string& name, const NameOptions& options,
                 const NamePart& first);
// `fds` are the part's buffer and, for a VMM allocation, its shareable descriptor.
Result<NameLease> CreateName(Connection& connection, const std::string& name,
                             const NameOptions& options, const NamePart& first,
                             std::span<const int> fds);
Result<NameLease> AddNamePart(Connection& connection, const NameInfo& draft, const NamePart& part,
                              std::span<const int> fds);
Status CommitName(Connection& connection, const NameInfo& draft);

struct OpenOptions {
  uint64_t version = 0;
  uint32_t part = 0;
  bool writable = false;
  bool keys_only = false;  // The caller has the memory mapped already.
  bool or_revision = false;
  std::chrono::milliseconds wait{};
};
Result<NameLease> OpenName(Connection& connection, const std::string& name,
                           const OpenOptions& options);

Result<std::vector<NameInfo>> ListNames(Connection& connection, const std::string& prefix);
Status RemoveName(Connection& connection, const std::string& name);

struct ExportedName {
  NameInfo info;
  std::vector<Keys> parts;
  Keys stamp;
};
Result<ExportedName> ExportName(Connection& connection, const std::string& name);

Result<NameInfo> AwaitName(Connection& connection, const std::string& name, uint64_t revision,
                           Deadline deadline);
Status WatchName(Connection& connection, const std::string& name, bool wanted);
Result<PrivateFd> OpenNameState(Connection& connection, const NameInfo& name);

// This mirrors EndUpdateRequest.
struct UpdateEnd {
  enum class Outcome : uint8_t { kAbandoned, kUnchanged, kFinished };

  Outcome outcome = Outcome::kAbandoned;
  uint64_t revision = 0;
  std::optional<std::string> metadata{};
};
// They return the update's id and the revision.
Result<uint64_t> BeginUpdate(Connection& connection, const NameInfo& name, bool rewrite);
Result<uint64_t> EndUpdate(Connection& connection, const NameInfo& name, uint64_t update,
                           const UpdateEnd& end);

Status KeepEndpoint(Connection& connection, const std::string& name, uint64_t endpoint);
Status DropEndpoint(Connection& connection, const std::string& name, uint64_t endpoint);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_NAMES_H_
