#ifndef RDMAREG_DAEMON_SESSION_CLIENTS_H_
#define RDMAREG_DAEMON_SESSION_CLIENTS_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace rdmareg {

class Client;

// Every client, from its handshake until all that it held is gone. Thread-safe; no method blocks.
class Clients {
 public:
  void Add(std::shared_ptr<Client> client) ABSL_LOCKS_EXCLUDED(mu_);
  void Remove(const Client& client) ABSL_LOCKS_EXCLUDED(mu_);

  // The client that the token was issued to, if it is still connected.
  absl::StatusOr<std::shared_ptr<Client>> Authenticate(std::string_view token) const
      ABSL_LOCKS_EXCLUDED(mu_);
  std::vector<std::shared_ptr<Client>> All() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  mutable absl::Mutex mu_;
  absl::flat_hash_map<std::string, std::shared_ptr<Client>> by_token_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_CLIENTS_H_
