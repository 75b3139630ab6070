// How the two sides of a self-test talk: one JSON object of strings on each line of a stream.
#ifndef RDMAREG_DAEMON_CTL_SELFTEST_CHANNEL_H_
#define RDMAREG_DAEMON_CTL_SELFTEST_CHANNEL_H_

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/unique_fd.h"

namespace rdmareg::ctl {

// Unknown keys are ignored, so that messages can grow.
using Note = std::map<std::string, std::string>;

// The number under `key`, which the other side has sent.
absl::StatusOr<uint64_t> Number(Note& note, const char* key, uint64_t most);

class Channel {
 public:
  static absl::StatusOr<std::pair<Channel, Channel>> Pair(absl::Duration timeout);
  // Says on standard error where it listens, and waits as long as `patience` for one connection.
  static absl::StatusOr<Channel> Accept(const std::string& address, uint32_t port,
                                        absl::Duration patience, absl::Duration timeout);
  // Tries again while nobody listens, so that the two sides can be started in either order.
  static absl::StatusOr<Channel> Dial(const std::string& host, uint32_t port,
                                      absl::Duration timeout);

  absl::Status Send(const Note& note);
  // `slack` is time that the other side is known to need, beyond the timeout.
  absl::StatusOr<Note> Receive(absl::Duration slack = absl::ZeroDuration());

  // Sends a question and returns its answer, or the failure that came instead.
  absl::StatusOr<Note> Ask(const Note& question);
  absl::Status Answer(const absl::StatusOr<Note>& answer);

 private:
  Channel(UniqueFd socket, absl::Duration timeout)
      : socket_(std::move(socket)), timeout_(timeout) {}

  UniqueFd socket_;
  absl::Duration timeout_;
  std::string unread_;
};

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_SELFTEST_CHANNEL_H_
