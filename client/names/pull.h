// Copies a name from another host. The source is never locked. It is checked before each chunk and
// after the last, and the copy becomes a version only if the source had the same one throughout.
#ifndef RDMAREG_CLIENT_NAMES_PULL_H_
#define RDMAREG_CLIENT_NAMES_PULL_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/session/client.h"
#include "client/wire/names.h"

namespace rdmareg::client::names {

// One version of a name on another host, and a way to read it.
class Source {
 public:
  struct Part {
    uint64_t length;
    std::string gpu;  // Its UUID on that host. Empty for host memory.
  };
  struct Read {
    Lease* lease;
    uint64_t offset;
    uint32_t source_part;
    uint64_t source_offset;
    uint64_t length;
  };

  virtual ~Source() = default;

  // Fails as stale if any byte may have changed since the version was described.
  virtual Status Check() = 0;
  // Also after a failure, no byte lands once it has returned, unless the daemon is not answering.
  virtual Status Fetch(std::span<const Read> reads) = 0;

  Status Lost(const char* why) const;

  std::string name;
  uint64_t version = 0;
  std::string metadata;
  std::vector<Part> parts;
  uint64_t chunk_bytes = 0;      // A good amount to read between two checks.
  const char* device = nullptr;  // If set, the NIC on which leases must have keys.
};

// What rdmareg_pull_options says, checked.
struct PullOptions {
  std::string name;  // Empty means the source's.
  NameOptions creation;
  std::optional<std::string> metadata;
  std::optional<std::string> place;  // A GPU's UUID, or empty for host memory.
  bool in_place = false;
  uint64_t instance = 0;
  std::vector<std::string> tensors;
  uint64_t chunk_bytes = 0;
  uint32_t timeout_ms = 0;
  std::function<bool(uint64_t done, uint64_t total)> progress;  // It returns false to cancel.
};

// Returns a lease on the first part of the copy.
Result<Lease*> Pull(Client& client, Source& source, const PullOptions& options);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_PULL_H_
