// Hands the slices of a peer's transfers to its rails as they have room, repeats those of a rail
// that fails, and sends each notice once all of its bytes are known to have landed.
//
// A slice has landed when the NIC has completed it and, where it matters, the peer has confirmed
// its own completion. It matters if a notice follows, or if the peer must copy or flush the bytes.
#ifndef RDMAREG_CLIENT_PEER_SCHEDULER_H_
#define RDMAREG_CLIENT_PEER_SCHEDULER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>

#include "client/peer/rails.h"
#include "client/peer/transfer.h"

namespace rdmareg::client::peer {

// The methods only record what has happened. Call Advance after any of them.
class Scheduler {
 public:
  Scheduler(Service& service, Peer& peer, Rails& rails)
      : service_(service), peer_(peer), rails_(rails) {}

  void Add(std::shared_ptr<Transfer> transfer);
  void Cancel(Transfer& transfer, const Status& why);
  void CancelAll(const Status& why);
  // Has the transfers that found no path look again.
  void Retry() { ready_.merge(stalled_); }
  void Advance();

  void OnCompletion(uint64_t slice, const Status& status);
  // Takes back the slices of a rail that both sides have closed.
  void Reclaim(const Rail& rail);
  // Fails every transfer. Those with slices on a rail end when it has closed.
  void Disconnect(const Status& why);

  Status On(const Done& done);
  Status On(const Data& data);
  void OnPayload();

  bool idle() const { return transfers_.empty(); }
  // Whether anything is waiting for an answer over TCP.
  bool awaits_peer() const { return awaiting_peer_ > 0; }
  uint64_t tcp_bytes() const { return tcp_bytes_; }

 private:
  // How an attempt to start a slice has ended.
  struct Outcome {
    enum { kStarted, kNoRoom, kNoPath, kFailed } kind;
    Status why;
  };
  // The rail for a slice, and the keys at its two ends.
  struct Route {
    Rail* rail = nullptr;
    Lease* lease = nullptr;
    const Remote* remote = nullptr;
  };
  struct Choice {
    Route best;
    bool usable = false;        // Some rail could take the slice, if it had room.
    bool unregistered = false;  // Some rail lacks only our keys.
    Status obstacle;            // What else keeps a rail from it, and rules out TCP.
  };
  using Queue = std::map<uint64_t, Transfer*>;  // In the order of posting.

  bool Dispatch(Transfer& transfer);
  Outcome Start(Slice& slice);
  Choice Choose(const Slice& slice, const Memory& memory);
  void Register(Transfer& transfer, Lease& lease);
  Outcome Prepare(Slice& slice);
  Outcome StartRdma(Slice& slice, const Route& route, const Memory& memory);
  Outcome StartTcp(Slice& slice, Memory& memory);

  void AwaitPeer(Slice& slice, bool awaits);
  Slice Take(uint64_t id);
  void Unprepare(Slice& slice);
  void Land(uint64_t id);
  void Requeue(Slice slice);
  void Stall(Transfer& transfer, const Status& why);
  void Fail(Transfer& transfer, const Status& why);
  void Review(Transfer& transfer);
  void SendNotices();
  void Finish(Transfer& transfer);

  Service& service_;
  Peer& peer_;
  Rails& rails_;

  std::unordered_map<uint64_t, std::shared_ptr<Transfer>> transfers_;  // Until they end.
  // A transfer with waiting slices is in one of these two.
  Queue ready_;
  Queue stalled_;
  Queue unannounced_;  // Those that have neither ended nor sent their notice.
  std::unordered_map<uint64_t, Slice> in_flight_;

  size_t awaiting_peer_ = 0;
  size_t preparing_ = 0;
  size_t notifying_ = 0;
  size_t tcp_slices_ = 0;
  uint64_t tcp_bytes_in_flight_ = 0;
  uint64_t tcp_bytes_ = 0;
  uint64_t receiving_ = 0;  // The slice whose payload is arriving.
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_SCHEDULER_H_
