// One version of a name, as another host needs it. docs/pulls.md has the serial form.
#ifndef RDMAREG_CLIENT_NAMES_MANIFEST_H_
#define RDMAREG_CLIENT_NAMES_MANIFEST_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "client/support/status.h"
#include "proto/peer_formats.h"

namespace rdmareg::client::names {

inline constexpr uint64_t kStampBytes = 16;

struct Manifest {
  struct Part {
    proto::RemoteMemory remote;
    std::string gpu;  // Empty for host memory.
  };

  static Result<Manifest> Parse(std::string_view text);
  std::string Serialize() const;

  std::string name;
  uint64_t version = 0;
  uint64_t epoch = 0;
  std::string metadata;
  std::vector<Part> parts;
  proto::RemoteMemory stamp;
};

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_MANIFEST_H_
