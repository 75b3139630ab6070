// The tenant's names, as a server offers them. When a peer asks for one, the server opens it and
// makes an ordinary offer of its parts, under a key that no program can spell. That offer lasts
// until the name has other memory, or until no peer has asked about it for a while.
#ifndef RDMAREG_CLIENT_PEER_NAME_OFFERS_H_
#define RDMAREG_CLIENT_PEER_NAME_OFFERS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "client/peer/service.h"
#include "client/wire/names.h"

namespace rdmareg::client::peer {

class Server;

class NameOffers {
 public:
  using Answer = std::function<void(NameState)>;

  static bool IsKey(const std::string& offer) { return offer.starts_with('\0'); }

  NameOffers(Service& service, Server& server) : service_(service), server_(server) {}

  void Add(std::string pattern) { patterns_.push_back(std::move(pattern)); }
  // `answer` runs once, now or in a job.
  void Describe(const DescribeName& request, Answer answer);
  void Tick();
  // For a server that has stopped, and so has withdrawn the offers.
  void Close();

 private:
  struct Offered;

  std::vector<Answer>& RequestReview(const std::string& name);
  // These let go of the lock.
  Result<NameState> Review(const std::string& name, bool wanted);
  void Withdraw(const std::string& name);
  // Call this without the lock.
  Result<std::shared_ptr<Offered>> Open(const NameInfo& name);

  Service& service_;
  Server& server_;
  std::vector<std::string> patterns_;
  std::map<std::string, std::shared_ptr<Offered>> offered_;
  // The names that a job is reviewing, and the requests for its next round.
  std::map<std::string, std::vector<Answer>> reviews_;
  size_t waiting_ = 0;  // Requests, in all.
  bool closed_ = false;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_NAME_OFFERS_H_
