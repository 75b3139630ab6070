// A connection carries NCCL's messages one way, over one queue pair.
//
// The receiver leads. For each receive it sends an offer, which says where the bytes may go. The
// sender holds a message back until it has an offer with the same tag, and then writes it with an
// immediate that names the offer. So a late receiver delays nothing but its own message, and the
// NIC never has to retry for it.
#ifndef RDMAREG_CLIENT_NCCL_CONNECTION_H_
#define RDMAREG_CLIENT_NCCL_CONNECTION_H_

#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "base/unique_fd.h"
#include "client/nccl/nccl_net.h"
#include "client/nccl/regions.h"
#include "client/nccl/session.h"

namespace rdmareg::nccl {

inline constexpr size_t kMaxGroup = 8;  // Buffers in one receive.
inline constexpr size_t kMaxRequests = kRequestsInFlight * kMaxGroup;

// On the wire, where one send holds those of one grouped receive. The handshake has the version.
struct Offer {
  uint64_t address;
  uint64_t capacity;
  uint32_t rkey;
  int32_t tag;
  uint32_t id;  // The immediate of each write that fills it.
  uint32_t reserved;
};
static_assert(std::endian::native == std::endian::little);
// In an immediate: the message takes several writes, and this is not the last.
inline constexpr uint32_t kMoreFollows = 1U << 31;

class Connection;

// What NCCL passes to `test`. It belongs to its connection.
struct Request {
  Connection* connection = nullptr;  // Null while it is free.
};

// What both ends have in common. The connector's thread makes it, and may later call End. All else
// is for one of NCCL's threads at a time, and only registration and destruction block.
class Connection {
 public:
  struct Setup {
    std::shared_ptr<Regions> regions;
    const Nic* nic = nullptr;
    int traffic_class = kNoTrafficClass;
    // That of the handshake. Either side shuts it down when its end closes or fails.
    std::shared_ptr<const UniqueFd> socket;
    std::string name;  // Such as "send to 10.0.0.2".
  };

  explicit Connection(Setup setup) : setup_(std::move(setup)) {}
  virtual ~Connection();

  // These three wait for the daemon.
  Status Open();
  Status Connect(const rdmareg_address& peer);
  // For after the socket has ended. Finds the cause, and fails whatever has not arrived by now.
  void End();

  const rdmareg_address& address() const { return pair_.address; }

  Result<std::shared_ptr<const Region>> Register(const Buffer& buffer) const {
    return setup_.regions->Register(*setup_.nic, buffer);
  }
  // Says whether the request has ended. If so, it sets `sizes`, unless null, and frees the request.
  virtual Result<bool> Test(Request& request, int* sizes) = 0;

 protected:
  // Takes the completions that there are.
  void Poll();
  // False if there is no room yet, or the connection has failed.
  bool Post(const rdmareg_operation& operation);
  void Fail(const Status& why);
  // OK until the connection has failed and the cause is known.
  Status failure();

  Status CheckMessage(const Region* region, const void* data, size_t size) const;
  // Registered room for kMaxRequests groups of offers.
  Offer* offers(size_t slot) const;
  rdmareg_slice OfferSlice(size_t slot, size_t count) const;
  uint32_t max_write_bytes() const { return max_write_bytes_; }

 private:
  // How many offers a message from the peer may hold.
  virtual size_t offers_per_receive() const = 0;
  // For one that succeeded. A receive's tag is its slot.
  virtual void OnCompletion(const rdmareg_completion& completion) = 0;

  // Fails the connection, and leaves it to End to find the cause.
  void Stop();
  void PostReceives();
  void ProbePeer();
  Status FindCause() const;

  const Setup setup_;
  HostBuffer offers_;
  QueuePair pair_;
  uint32_t max_write_bytes_ = 0;
  uint64_t receives_posted_ = 0;
  uint64_t receives_completed_ = 0;
  std::chrono::steady_clock::time_point next_probe_;
  bool failed_ = false;
  Status failure_;

  // Written by End.
  Status cause_;
  std::atomic<bool> cause_known_ = false;
  std::atomic<bool> cannot_flush_ = false;
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_CONNECTION_H_
