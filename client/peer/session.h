// A server's side of one connection: it answers the dialler's requests, and holds this side's ends
// of its rails. It trusts nothing in a request, and bounds all that one can make it keep.
#ifndef RDMAREG_CLIENT_PEER_SESSION_H_
#define RDMAREG_CLIENT_PEER_SESSION_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "client/peer/server.h"
#include "client/peer/stream.h"

namespace rdmareg::client::peer {

class Session final : private Stream::Receiver, public std::enable_shared_from_this<Session> {
 public:
  Session(Service& service, Server& server, std::string address)
      : service_(service), server_(&server), address_(std::move(address)) {}

  // Each of these three may end the session, which makes the server forget it.
  void Start(PrivateFd socket);
  void Tick(Deadline now);
  // A failure is reported to the program as the loss of a peer. The rails close soon afterwards.
  void End(const Status& why);

  const std::string& address() const { return address_; }
  uint64_t dialler() const { return dialler_; }
  bool greeted() const { return stream_->greeted(); }
  Deadline accepted_at() const { return accepted_at_; }

  void SendEncoded(std::string_view message, Payload payload = {});
  // Closes the rails whose port or daemon has gone.
  void CheckRails();
  // If the offer has ended, this session does not touch its memory again.
  void OnOfferChanged(const Offer& offer);
  void OnNoticeTaken(uint64_t request);

 private:
  struct Rail {
    Port port;
    std::shared_ptr<Endpoint> endpoint;
    bool busy = true;  // A job is opening or closing it.
    Status failure;
    // Each write with immediate has a Confirm, and either can come first.
    std::deque<uint32_t> arrived;
    std::deque<Confirm> confirms;
  };
  struct Write {
    uint64_t request;
    uint64_t offer;
    Status status;
    std::unique_ptr<Arrival> arrival;
  };

  void Serve();
  void Send(const Reply& reply, Payload payload = {}) {
    SendEncoded(Encode(reply), std::move(payload));
  }

  Status OnMessage(std::string_view message) override;
  Status OnPayload() override;
  Status On(const Join& join);
  Status On(const Leave& leave);
  Status On(const List& list);
  Status On(const Lookup& lookup);
  Status On(const OpenRail& open);
  Status On(const CloseRail& close);
  Status On(const Move& move);
  Status On(const Prepare& prepare);
  Status On(const Confirm& confirm);
  Status On(const Notify& notify);
  Status On(const Retract& retract);
  Status On(const DescribeName& describe);

  Result<Offer::Part*> PartOf(const Extent& extent) const;
  Result<Offer::Part*> Admit(const Extent& extent, bool write) const;

  Status Connect(uint64_t id, const rdmareg_address& peer);
  void Close(uint64_t id, const Status& why);
  void OnCompletion(uint64_t id, const rdmareg_completion& completion);
  void Match(uint64_t id);
  Status Finish(const Confirm& confirm);

  Service& service_;
  Server* server_;  // NULL once it has ended.
  const std::string address_;
  const Deadline accepted_at_ = Clock::now();
  std::unique_ptr<Stream> stream_;
  uint64_t dialler_ = 0;
  bool leaving_ = false;

  std::unordered_set<uint64_t> looked_up_;
  std::map<uint64_t, Rail> rails_;
  // The writes to staged memory that have been prepared. They outlive the rails that carry them.
  std::unordered_map<uint64_t, Write> prepared_;
  std::optional<Write> incoming_;  // Over TCP.
  size_t held_notices_ = 0;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_SESSION_H_
