// A dialler's RDMA rails to one peer: which pairs of ports to connect, and the life of each.
//
// A rail is a fresh pair of endpoints each time that it opens. It is up once a write of no bytes
// has crossed it. After a failure it is closed on both sides before its slices may be repeated, so
// that none of its bytes can land later than they do.
#ifndef RDMAREG_CLIENT_PEER_RAILS_H_
#define RDMAREG_CLIENT_PEER_RAILS_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "client/peer/service.h"

namespace rdmareg::client::peer {

class Peer;

struct Rail {
  enum class State { kDown, kOpening, kUp, kClosing };

  Port local;
  Port remote;
  uint32_t lane;       // Which of the pair's queue pairs it is.
  const char* device;  // The local one, from InternDevice.
  // The places of its ports among each side's, or -1 unless both are active.
  int local_index = -1;
  int remote_index = -1;

  State state = State::kDown;
  bool has_worked = false;
  bool wanted = false;   // A transfer would have preferred it.
  uint32_t strikes = 0;  // The times in a row that the path has failed.
  Status failure;        // The latest.
  Deadline retry_at{};

  // These belong to one opening.
  uint64_t id = 0;
  std::shared_ptr<Endpoint> endpoint;
  uint64_t peer_epoch = 0;
  bool busy = false;  // A job is at work on it.
  bool peer_has_end = false;

  // The scheduler keeps these.
  uint64_t bytes = 0;
  uint64_t bytes_in_flight = 0;
  size_t ranges_in_flight = 0;
  uint32_t slices_in_flight = 0;
};

class Rails {
 public:
  Rails(Service& service, Peer& peer, uint32_t lanes)
      : service_(service), peer_(peer), lanes_(lanes) {}

  std::deque<Rail>& all() { return rails_; }
  size_t Count(Rail::State state) const;
  // Whether a rail that has not failed yet is on its way up.
  bool Promising() const;
  // Whether bytes may go over TCP for want of a rail. A refusal is final, and any other failure is
  // a reason to wait.
  Status CheckFallback() const;
  // Why there is no rail, for a message.
  std::string Explain() const;

  // Follows what each side has said of its ports, and opens the rails that are due.
  void Update();
  // The connection has ended, so the peer will not answer for its ends.
  void Disconnect(const Status& why);
  // With `strike`, the path is to blame, and is left alone for a while.
  void Fail(Rail& rail, const Status& why, bool strike);

  Status On(const RailOpened& opened);
  Status On(const RailClosed& closed);

 private:
  Rail* Find(uint64_t id);
  void Pair(const Host& local, const Host& remote);
  void OpenDue();
  void Open(Rail& rail);
  void RunJob(Rail& rail, std::function<Status()> step, bool urgent = false);
  void OnCompletion(Rail& rail, const rdmareg_completion& completion);
  void Retire(Rail& rail);
  void Announce(uint32_t kind, const Rail& rail, const std::string& what);

  Service& service_;
  Peer& peer_;
  const uint32_t lanes_;
  std::deque<Rail> rails_;  // None is ever removed.
  // As Pair last saw them.
  Host local_;
  Host remote_;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_RAILS_H_
