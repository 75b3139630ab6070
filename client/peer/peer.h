// A dialler: its connection to one server, which it makes again when that is lost, and its lookups.
// Its Rails and its Scheduler do the rest.
#ifndef RDMAREG_CLIENT_PEER_PEER_H_
#define RDMAREG_CLIENT_PEER_PEER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/peer/rails.h"
#include "client/peer/scheduler.h"
#include "client/peer/socket.h"
#include "client/peer/stream.h"
#include "rdmareg/peers.h"

namespace rdmareg::client::peer {

class Peer final : public Service::Member,
                   private Stream::Receiver,
                   public std::enable_shared_from_this<Peer> {
 public:
  struct Options {
    Secret secret;
    bool tcp = true;
    uint32_t queue_pairs = 1;
    Clock::duration keep_trying{};
  };
  struct RailInfo {
    uint32_t kind;   // RDMAREG_RAIL_RDMA or _TCP
    uint32_t state;  // RDMAREG_RAIL_UP and so on
    std::string device;
    std::string peer_device;
    uint64_t bytes;
    std::string message;
  };

  // These take the lock, and do what the C functions of these names do.
  static Result<std::shared_ptr<Peer>> Dial(Service& service, std::string_view address,
                                            const Options& options);
  Result<std::shared_ptr<RemoteOffer>> LookUp(const std::string& name);
  Result<std::vector<std::string>> Offers();
  Result<NameState> AskAboutName(const std::string& name, const std::string& offer);
  Status Post(const std::shared_ptr<Transfer>& transfer);
  Status Wait(const Transfer& transfer, Deadline deadline);
  void Cancel(Transfer& transfer);
  Status Notify(std::string data, Deadline deadline);
  std::vector<RailInfo> Describe();
  Result<int> fd();
  Status Close();

  Peer(Service& service, std::string_view address, HostPort where, const Options& options);

  // These need no lock.
  uint64_t id() const { return id_; }
  const std::string& address() const { return address_; }
  const Options& options() const { return options_; }

  // The rest is for its rails and its scheduler.

  bool connected() const { return connected_; }
  const Host& host() const { return host_; }
  Stream& stream() { return *stream_; }
  Scheduler& scheduler() { return scheduler_; }
  uint64_t NewId() { return next_id_++; }

  // It is dropped if there is no connection, and otherwise goes with the next Advance.
  void Send(const Request& request, Payload payload = {});
  // Starts whatever can start.
  void Advance();
  void Announce(Event event);
  void OnRailsChanged();
  void OnFallback();
  void OnTransferEnded();

 private:
  // A request whose caller is waiting.
  struct Call {
    std::string name;
    bool answered = false;
    Status status;
    std::shared_ptr<RemoteOffer> offer;
    std::vector<std::string> names;
    NameState name_state;
  };

  void Tick(Deadline now) override;
  void OnSurvey() override;
  void Drain(const Status& why, Deadline deadline) override;
  void End(const Status& why) override;

  void Connect();
  void TryNextAddress(Status failure);
  void Serve();
  void Lose(const Status& why);
  void Disconnect(const Status& why);
  // These let go of the lock.
  Status Await(Deadline deadline, const char* what, const std::function<bool()>& done);
  Status AwaitConnection();
  Status AwaitFirstPath();
  Status Ask(uint64_t id, const Request& request, Call& call);
  Result<std::shared_ptr<RemoteOffer>> Fetch(const std::string& name);
  Status Refresh(RemoteOffer& offer);

  Status OnMessage(std::string_view message) override;
  Status OnPayload() override;
  Status On(Host& host);
  Status On(Names& names);
  Status On(NameState& state);
  Status On(const OfferState& state);
  Status On(const RailOpened& opened) { return rails_.On(opened); }
  Status On(const RailClosed& closed) { return rails_.On(closed); }
  Status On(const Done& done) { return scheduler_.On(done); }
  Status On(const Data& data) { return scheduler_.On(data); }
  Call* Answer(uint64_t request);

  Service& service_;
  const uint64_t id_ = RandomId();
  const std::string address_;
  const HostPort where_;
  const Options options_;
  Condition changed_;
  Signal transfers_ended_;
  Status closing_;
  Status ended_;
  uint64_t next_id_ = 1;

  bool connecting_ = false;
  bool connected_ = false;
  uint64_t connections_ = 0;
  Status failure_;  // Why it is not connected.
  Deadline redial_at_{};
  std::vector<SocketAddress> untried_;
  std::unique_ptr<Stream> stream_;
  Host host_;
  bool on_tcp_ = false;

  std::unordered_map<uint64_t, Call*> calls_;
  std::unordered_map<uint64_t, std::weak_ptr<RemoteOffer>> offers_;
  Rails rails_;
  Scheduler scheduler_;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_PEER_H_
