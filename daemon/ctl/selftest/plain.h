// One end of a connection that this process makes with verbs itself, with no daemon. Its speed is
// what the daemon's is compared with.
#ifndef RDMAREG_DAEMON_CTL_SELFTEST_PLAIN_H_
#define RDMAREG_DAEMON_CTL_SELFTEST_PLAIN_H_

#include <cstdint>
#include <memory>
#include <string>

#include "base/mapping.h"
#include "daemon/ctl/selftest/channel.h"
#include "daemon/device/route.h"

namespace rdmareg::ctl {

class PlainEnd {
 public:
  // Fails if this user cannot open the NIC, or pin `size` bytes. The port and GID are those that
  // the daemon chose for its endpoint.
  static absl::StatusOr<std::unique_ptr<PlainEnd>> Open(const std::string& device, uint8_t port,
                                                        uint32_t gid_index, uint64_t size);

  Note Describe() const;  // For the other end's Connect().
  absl::Status Connect(Note& peer);

  absl::Status Post(Opcode opcode, uint64_t length);
  absl::Status Await();  // For the oldest operation.

 private:
  Route route_;
  Mapping memory_;
  MemoryRegion region_;
  std::shared_ptr<CompletionQueue> completions_;
  std::unique_ptr<QueuePair> queue_pair_;
  uint32_t rkey_ = 0;
};

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_SELFTEST_PLAIN_H_
