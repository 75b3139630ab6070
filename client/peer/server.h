// A listener, with its offers and its queue of notices. Each connection to it is a Session.
#ifndef RDMAREG_CLIENT_PEER_SERVER_H_
#define RDMAREG_CLIENT_PEER_SERVER_H_

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/peer/name_offers.h"
#include "client/peer/offer.h"
#include "client/peer/service.h"
#include "client/peer/socket.h"

namespace rdmareg::client::peer {

class Session;

struct Notice {
  std::string data;
  std::string peer;  // The address that it came from.
};

class Server final : public Service::Member, public std::enable_shared_from_this<Server> {
 public:
  struct Options {
    Secret secret;
    bool insecure = false;  // It may listen beyond loopback with no secret.
    bool tcp = true;
  };

  // These take the lock, and do what the C functions of these names do.
  static Result<std::shared_ptr<Server>> Listen(Service& service, std::string_view address,
                                                const Options& options);
  Status AddOffer(const std::string& name, std::shared_ptr<Offer> offer);
  Status OfferNames(std::string pattern);
  Status Withdraw(const std::string& name);
  Result<Notice> NextNotice(Deadline deadline);
  Result<int> fd();
  Status Close();

  Server(Service& service, Listener listener, const Options& options);

  const std::string& address() const { return address_; }

  // The rest is for sessions.

  const Options& options() const { return options_; }
  const std::string& host_message() const { return host_message_; }
  Status Admit(Session& session);
  void Forget(const Session& session);

  NameOffers& name_offers() { return name_offers_; }
  std::vector<std::string> Names() const;
  // These give NULL if there is none.
  Offer* Find(const std::string& name) const;
  Offer* Find(uint64_t id) const;
  // Ends the offers that the operator has revoked, as far as the client has heard.
  void EndRevokedOffers();

  // The session is answered once the queue has taken the notice.
  void Deliver(Session& session, Notify notify);
  // Returns whether the notice was still waiting for room.
  bool Retract(const Session& session, uint64_t request);

 private:
  struct HeldNotice {
    Session* session;
    Notify notify;
  };

  void Tick(Deadline now) override;
  void OnSurvey() override;
  void End(const Status& why) override;

  void Accept();
  void UpdateHost();
  void RequestReview();
  void Review();
  Status CheckRegistered(const Offer& offer);
  void Publish(Offer& offer);
  std::vector<Regions::OwnLease> EndOffer(Offer& offer, const Status& why);
  Status Dispose(std::vector<std::shared_ptr<Offer>> offers, const Status& why, bool wait);
  Status Stop(const Status& why, bool wait);
  void AcceptNotices();

  Service& service_;
  const Options options_;
  Listener listener_;
  const std::string address_;
  std::unique_ptr<Poller::Watch> watch_;
  Status ended_;
  std::string host_message_;

  std::list<std::shared_ptr<Session>> strangers_;  // They have not proved the secret. Oldest first.
  std::unordered_map<uint64_t, std::shared_ptr<Session>> sessions_;  // By dialler.

  std::map<std::string, std::shared_ptr<Offer>> offers_;
  std::unordered_map<uint64_t, Offer*> offers_by_id_;
  NameOffers name_offers_{service_, *this};
  bool reviewing_ = false;
  bool review_wanted_ = false;
  Deadline next_review_ = Deadline::max();
  std::pair<uint64_t, uint64_t> checked_;  // The connection and generation of EndRevokedOffers.

  std::deque<Notice> notices_;
  std::deque<HeldNotice> held_;
  Condition has_notice_;
  Signal readable_;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_SERVER_H_
