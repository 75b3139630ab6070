#ifndef RDMAREG_CLIENT_NAMES_LEASES_H_
#define RDMAREG_CLIENT_NAMES_LEASES_H_

#include <memory>
#include <utility>
#include <vector>

#include "client/session/client.h"

namespace rdmareg::client::names {

// Owns leases that the library has taken for itself. Destruction waits for the daemon, so that a
// draft's name is free again when a failed call returns.
class Leases {
 public:
  explicit Leases(Client& client) : client_(client.shared_from_this()) {}
  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;
  ~Leases() {
    static_cast<void>(client_->Release(leases_));
    for (Lease* busy : leases_) {
      if (busy != nullptr) client_->ReleaseDeferred(*busy);
    }
  }

  Result<Lease*> Add(Result<Lease*> lease) {
    if (lease.ok()) leases_.push_back(*lease);
    return lease;
  }
  Lease* Take(size_t index) { return std::exchange(leases_[index], nullptr); }

  bool empty() const { return leases_.empty(); }
  size_t size() const { return leases_.size(); }
  Lease* operator[](size_t index) const { return leases_[index]; }

 private:
  const std::shared_ptr<Client> client_;
  std::vector<Lease*> leases_;
};

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_LEASES_H_
