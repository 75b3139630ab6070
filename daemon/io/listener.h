#ifndef RDMAREG_DAEMON_IO_LISTENER_H_
#define RDMAREG_DAEMON_IO_LISTENER_H_

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "base/unique_fd.h"
#include "daemon/io/event_loop.h"

namespace rdmareg {

// Makes the directory if it is missing, and gives it `mode` whatever the umask.
absl::Status MakeDirectory(const std::string& path, mode_t mode);

// The same for a directory that gets an SELinux context, whose type passes to all that is made in
// it.
absl::Status MakeLabelledDirectory(const std::string& path, mode_t mode,
                                   const std::string& context);

// Makes the runtime directory and holds it for as long as the result is open. The kernel drops the
// lock when a daemon dies, so any socket that the holder finds there is stale.
absl::StatusOr<UniqueFd> LockRuntimeDirectory(const std::string& path);

// Closes a socket that is charged to nobody and so may not queue for a worker. If the peer has left
// a lingering TCP socket in it, a signal cuts that wait short.
void CloseRefused(UniqueFd socket);

// A listening Unix socket. For the event loop's thread only.
class Listener {
 public:
  using Handler = absl::AnyInvocable<void(UniqueFd)>;

  // Replaces whatever is at `path`, and removes the socket when destroyed. If `activated` holds a
  // socket that is bound there, it takes that one instead, and leaves the path to its maker.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(EventLoop& loop, std::string path, int type,
                                                        mode_t mode,
                                                        std::vector<UniqueFd>& activated);
  ~Listener();

  // Until this is called, peers wait in the backlog. Accepted sockets are non-blocking.
  absl::Status Serve(Handler handler);

 private:
  Listener(EventLoop& loop, std::string path, UniqueFd socket, bool owns_path)
      : loop_(loop), path_(std::move(path)), socket_(std::move(socket)), owns_path_(owns_path) {}

  void Accept();

  EventLoop& loop_;
  const std::string path_;
  UniqueFd socket_;
  const bool owns_path_;
  Handler handler_;
  EventLoop::TimerId pause_;
  bool out_of_descriptors_ = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_IO_LISTENER_H_
