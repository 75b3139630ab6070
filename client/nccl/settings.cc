#include "client/nccl/settings.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>

#include "client/nccl/errors.h"

namespace rdmareg::nccl {
namespace {

std::string Variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): as NCCL does.
  return value == nullptr ? "" : value;
}

// Leaves `number` alone if the variable is unset, or has NCCL's -1 for "choose for me".
Status ReadNumber(const char* name, int64_t most, std::optional<uint32_t>& number) {
  const std::string text = Variable(name);
  if (text.empty() || text == "-1") return {};
  char* end = nullptr;
  const int64_t value = std::strtoll(text.c_str(), &end, 0);
  if (*end != '\0' || value < 0 || value > most) {
    return Error(RDMAREG_INVALID, "%s is \"%.64s\"; give a number from 0 to %ld", name,
                 text.c_str(), most);
  }
  number = static_cast<uint32_t>(value);
  return {};
}

bool Consume(std::string_view& text, char prefix) {
  const bool found = text.starts_with(prefix);
  if (found) text.remove_prefix(1);
  return found;
}

// Removes and returns the text before `separator`.
std::string_view TakeUntil(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(taken.size());
  Consume(text, separator);
  return taken;
}

}  // namespace

Result<Settings> Settings::FromEnvironment() {
  Settings settings{.interfaces = Variable("NCCL_SOCKET_IFNAME"), .nics = Variable("NCCL_IB_HCA")};
  const std::string family = Variable("NCCL_SOCKET_FAMILY");
  settings.family = family == "AF_INET" ? AF_INET : family == "AF_INET6" ? AF_INET6 : AF_UNSPEC;

  std::optional<uint32_t> timeout;
  std::optional<uint32_t> retries;
  std::optional<uint32_t> relaxed_ordering;
  RETURN_IF_FAILED(ReadNumber("NCCL_IB_GID_INDEX", 255, settings.gid_index));
  RETURN_IF_FAILED(ReadNumber("NCCL_IB_TC", 255, settings.traffic_class));
  RETURN_IF_FAILED(ReadNumber("NCCL_IB_SL", 15, settings.service_level));
  RETURN_IF_FAILED(ReadNumber("NCCL_IB_TIMEOUT", INT32_MAX, timeout));
  RETURN_IF_FAILED(ReadNumber("NCCL_IB_RETRY_CNT", INT32_MAX, retries));
  RETURN_IF_FAILED(ReadNumber("NCCL_IB_PCI_RELAXED_ORDERING", 2, relaxed_ordering));

  // A try lasts 4.096 us times two to the power of the timeout, so the defaults make 34 s. To NCCL,
  // 0 means no limit. The longest that an endpoint takes is 29, which is 37 minutes.
  const uint32_t exponent = timeout == 0 ? 29 : std::min(timeout.value_or(20), 29U);
  settings.ack_timeout_us = static_cast<uint32_t>((uint64_t{4096} << exponent) / 1000);
  settings.retries = std::min(retries.value_or(7), 7U);
  settings.relaxed_ordering = relaxed_ordering != 0;
  return settings;
}

bool Selects(std::string_view list, std::string_view name, std::optional<uint32_t> port) {
  const bool others = Consume(list, '^');
  const bool whole = Consume(list, '=');
  if (list.empty()) return true;
  while (!list.empty()) {
    std::string_view item = TakeUntil(list, ',');
    const std::string_view prefix = TakeUntil(item, ':');
    const std::string_view item_port = TakeUntil(item, ':');
    if (prefix.empty() || !(whole ? name == prefix : name.starts_with(prefix))) continue;
    if (!port || item_port.empty() || item_port == std::to_string(*port)) return !others;
  }
  return others;
}

}  // namespace rdmareg::nccl
