// One message with descriptors on a Unix socket. Neither call waits or raises SIGPIPE.
#ifndef RDMAREG_BASE_PACKET_H_
#define RDMAREG_BASE_PACKET_H_

#include <sys/socket.h>

#include <cstddef>
#include <span>
#include <vector>

#include "base/unique_fd.h"

namespace rdmareg {

// The kernel's limit for one message (SCM_MAX_FD).
inline constexpr size_t kMaxPacketFds = 253;

struct Packet {
  int error = 0;                     // An errno value; EAGAIN if nothing is waiting.
  std::span<const std::byte> bytes;  // Empty for an empty message and at the end of the stream.
  std::vector<UniqueFd> fds;         // A truncated message still installs descriptors.
  bool bytes_truncated = false;
  bool fds_truncated = false;  // The receiver is out of descriptors.
};

// Room for the descriptors of any one message.
struct alignas(cmsghdr) PacketControl {
  std::byte bytes[CMSG_SPACE(kMaxPacketFds * sizeof(int))];
};

// Takes the descriptors that recvmsg has just installed.
std::vector<UniqueFd> OwnDescriptors(msghdr& message);

// Returns 0 or an errno value.
int SendPacket(int socket, std::span<const std::byte> bytes, std::span<const int> fds = {});

// The result's bytes point into `buffer`. Its descriptors are close-on-exec.
Packet ReceivePacket(int socket, std::span<std::byte> buffer);

}  // namespace rdmareg

#endif  // RDMAREG_BASE_PACKET_H_
