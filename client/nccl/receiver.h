#ifndef RDMAREG_CLIENT_NCCL_RECEIVER_H_
#define RDMAREG_CLIENT_NCCL_RECEIVER_H_

#include <array>
#include <cstdint>
#include <deque>
#include <span>

#include "client/nccl/connection.h"
#include "client/nccl/flusher.h"

namespace rdmareg::nccl {

// The end of a connection that offers buffers to its peer.
class Receiver final : public Connection {
 public:
  struct Destination {
    std::byte* data = nullptr;
    size_t capacity = 0;
    int tag = 0;
    const Region* region = nullptr;
  };

  using Connection::Connection;

  // Receives one message into each of up to kMaxGroup buffers. Gives null if there is no room yet.
  Result<Request*> Receive(std::span<const Destination> destinations);
  // Makes sure that bytes which were received at `data` have reached the GPU. Gives null if there
  // is nothing to wait for.
  Result<Request*> Flush(const void* data, const Region* region);
  Result<bool> Test(Request& request, int* sizes) override;

 private:
  struct Message {
    Destination destination;
    uint64_t size = 0;    // So far.
    uint64_t copied = 0;  // Out of the staging buffer.
    bool awaited = false;
  };
  struct ReceiverRequest : Request {
    Flusher* flusher = nullptr;  // Set in a FlushRequest, and null in a Group.
  };
  struct Group : ReceiverRequest {
    size_t count = 0;
    std::array<Message, kMaxGroup> messages;
  };
  struct FlushRequest : ReceiverRequest {
    Flusher::Flush flush;
  };

  size_t offers_per_receive() const override { return 0; }
  void OnCompletion(const rdmareg_completion& completion) override;
  Result<bool> TestGroup(Group& group, int* sizes);
  static void CopyArrived(Message& message);

  std::array<Group, kMaxRequests> groups_;
  uint64_t started_ = 0;  // Groups, which take their slots in turn.
  // It grows on demand, because NCCL takes a null request to mean that no flush is needed.
  std::deque<FlushRequest> flushes_;
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_RECEIVER_H_
