#include "daemon/session/clients.h"

#include <utility>

#include "daemon/session/client.h"
#include "daemon/support/error.h"

namespace rdmareg {

void Clients::Add(std::shared_ptr<Client> client) {
  const std::string& token = client->token();
  absl::MutexLock lock(&mu_);
  by_token_[token] = std::move(client);
}

void Clients::Remove(const Client& client) {
  absl::MutexLock lock(&mu_);
  by_token_.erase(client.token());
}

absl::StatusOr<std::shared_ptr<Client>> Clients::Authenticate(std::string_view token) const {
  if (token.empty()) {
    return Error(Reason::kUnauthenticated,
                 "the call has no rdmareg-token metadata; get a token from fd.sock");
  }
  absl::MutexLock lock(&mu_);
  const auto entry = by_token_.find(absl::string_view(token.data(), token.size()));
  if (entry != by_token_.end() && !entry->second->ended()) return entry->second;
  return Error(Reason::kUnauthenticated,
               "the token is wrong, or its connection to fd.sock has ended; connect again");
}

std::vector<std::shared_ptr<Client>> Clients::All() const {
  std::vector<std::shared_ptr<Client>> all;
  absl::MutexLock lock(&mu_);
  all.reserve(by_token_.size());
  for (const auto& [token, client] : by_token_) all.push_back(client);
  return all;
}

}  // namespace rdmareg
