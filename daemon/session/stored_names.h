#ifndef RDMAREG_DAEMON_SESSION_STORED_NAMES_H_
#define RDMAREG_DAEMON_SESSION_STORED_NAMES_H_

#include <vector>

#include "daemon/io/systemd.h"
#include "daemon/session/host.h"
#include "daemon/session/jobs.h"

namespace rdmareg {

// The names that the last daemon stored, until each has a NIC to be registered with.
class StoredNames {
 public:
  StoredNames(Host& host, Jobs& jobs, NameStore& store, std::vector<Inherited::Stored> stored)
      : host_(host), jobs_(jobs), store_(store), waiting_(std::move(stored)) {}

  // Call it once. It restores those that it can, which may take a minute. A worker then tries the
  // rest again every second, so a NIC's siblings have mostly appeared too by the time that it does.
  void Restore();

 private:
  Host& host_;
  Jobs& jobs_;
  NameStore& store_;
  std::vector<Inherited::Stored> waiting_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_STORED_NAMES_H_
