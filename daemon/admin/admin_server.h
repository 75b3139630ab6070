#ifndef RDMAREG_DAEMON_ADMIN_ADMIN_SERVER_H_
#define RDMAREG_DAEMON_ADMIN_ADMIN_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmareg {

class Configurator;
class Declarations;
class Drains;
struct Host;

// Serves rdmareg.v1.Admin, with health and reflection. The RpcServer's thread, which never blocks,
// reads its connections, so that must outlive this. Calls run on threads of their own, so an
// operator gets through whatever tenants do. Destruction cancels the calls in progress.
class AdminServer {
 public:
  static absl::StatusOr<std::unique_ptr<AdminServer>> Start(Host& host, Configurator& configurator,
                                                            Declarations& declarations,
                                                            Drains& drains);
  virtual ~AdminServer() = default;

  // The caller has checked who is at the other end. The socket is non-blocking.
  virtual void Serve(UniqueFd socket) = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_ADMIN_SERVER_H_
