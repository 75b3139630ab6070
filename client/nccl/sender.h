#ifndef RDMAREG_CLIENT_NCCL_SENDER_H_
#define RDMAREG_CLIENT_NCCL_SENDER_H_

#include <array>
#include <cstdint>
#include <vector>

#include "client/nccl/connection.h"

namespace rdmareg::nccl {

// The end of a connection that writes messages into the buffers that its peer offers.
class Sender final : public Connection {
 public:
  using Connection::Connection;

  // Gives null if the message cannot start yet, such as before its receive has been posted.
  Result<Request*> Send(const void* data, size_t size, int tag, const Region* region);
  Result<bool> Test(Request& request, int* sizes) override;

 private:
  struct Message : Request {
    Offer offer{};
    const Region* region = nullptr;  // Null if it is empty.
    const std::byte* data = nullptr;
    uint64_t size = 0;
    uint64_t posted_bytes = 0;
    bool done = false;
  };

  size_t offers_per_receive() const override { return kMaxGroup; }
  void OnCompletion(const rdmareg_completion& completion) override;
  void PostWrites();
  rdmareg_slice PrepareWrite(const Message& message) const;

  std::vector<Offer> unused_offers_;  // The oldest first.
  std::array<Message, kMaxRequests> messages_;
  // Counts of messages, which take their slots in turn.
  uint64_t started_ = 0;
  uint64_t posted_ = 0;
};

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_SENDER_H_
