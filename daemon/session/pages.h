// The daemon's side of the pages in proto/status_page.h.
#ifndef RDMAREG_DAEMON_SESSION_PAGES_H_
#define RDMAREG_DAEMON_SESSION_PAGES_H_

#include <linux/futex.h>

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "base/mapping.h"
#include "base/unique_fd.h"

namespace rdmareg {

// A page that we can write, with a descriptor through which others can only read.
struct PublishedPage {
  static absl::StatusOr<PublishedPage> Create(const char* name);

  Mapping mapping;
  UniqueFd fd;
};

// Shows this daemon as alive until the object is destroyed or the thread that made it dies, however
// it dies. It takes over that thread's robust list, so the thread can use no robust mutex.
class Liveness {
 public:
  static absl::StatusOr<std::unique_ptr<Liveness>> Create(uint64_t epoch);
  ~Liveness();

  int fd() const { return page_.fd.get(); }

 private:
  explicit Liveness(PublishedPage page) : page_(std::move(page)) {}

  const PublishedPage page_;
  // The list stays out of the page, where it would show our addresses to every tenant.
  robust_list_head list_{};
  robust_list entry_{};
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_PAGES_H_
