#include "daemon/device/work.h"

#include <array>
#include <cstddef>

namespace rdmareg {

const char* NameOf(Transport transport) { return transport == Transport::kRc ? "RC" : "UC"; }

const char* NameOf(Opcode opcode) {
  constexpr std::array kNames = {"write",
                                 "write with immediate",
                                 "read",
                                 "send",
                                 "send with immediate",
                                 "compare-and-swap",
                                 "fetch-and-add",
                                 "receive",
                                 "receive of a write"};
  return kNames[static_cast<size_t>(opcode)];
}

const char* NameOf(WorkStatus status) {
  constexpr std::array kNames = {"success",
                                 "flushed",
                                 "local length error",
                                 "local protection error",
                                 "local operation error",
                                 "remote access error",
                                 "remote invalid request",
                                 "remote operation error",
                                 "retries exceeded",
                                 "receiver-not-ready retries exceeded",
                                 "unmappable memory",
                                 "fatal error"};
  static_assert(kNames.size() == static_cast<size_t>(WorkStatus::kFatal) + 1);
  return kNames[static_cast<size_t>(status)];
}

}  // namespace rdmareg
