// NCCL's own environment variables, with the meaning that NCCL's InfiniBand transport gives them.
#ifndef RDMAREG_CLIENT_NCCL_SETTINGS_H_
#define RDMAREG_CLIENT_NCCL_SETTINGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "rdmareg/result.hpp"

namespace rdmareg::nccl {

struct Settings {
  static Result<Settings> FromEnvironment();

  std::string interfaces;  // NCCL_SOCKET_IFNAME
  int family = 0;          // NCCL_SOCKET_FAMILY: AF_INET, AF_INET6 or AF_UNSPEC.
  std::string nics;        // NCCL_IB_HCA
  std::optional<uint32_t> gid_index;
  std::optional<uint32_t> traffic_class;
  std::optional<uint32_t> service_level;
  uint32_t ack_timeout_us = 0;
  uint32_t retries = 0;
  bool relaxed_ordering = true;
};

// Whether a list like "eth,ib0:1" selects this name and port. Its items are prefixes. A leading ^
// selects all others, and an = after that asks for whole names. An empty list selects everything.
bool Selects(std::string_view list, std::string_view name, std::optional<uint32_t> port = {});

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_SETTINGS_H_
