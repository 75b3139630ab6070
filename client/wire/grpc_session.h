// Unary gRPC calls over HTTP/2, as bytes in and bytes out. It does no I/O and takes no lock.
#ifndef RDMAREG_CLIENT_WIRE_GRPC_SESSION_H_
#define RDMAREG_CLIENT_WIRE_GRPC_SESSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/support/status.h"

struct nghttp2_session;

namespace rdmareg::client {

class GrpcSession {
 public:
  // The response's body, for DecodeReply, or the call's failure.
  using Outcome = Result<std::vector<uint8_t>>;
  using Done = std::function<void(Outcome)>;

  // Throws std::bad_alloc, as does any container.
  explicit GrpcSession(std::string token, int32_t first_stream_id = 1);
  GrpcSession(const GrpcSession&) = delete;
  GrpcSession& operator=(const GrpcSession&) = delete;
  ~GrpcSession();

  // `path` must outlive the call. `done` runs inside Receive or Produce, at most once.
  Status Start(const char* path, std::string body, Done done);

  // After a failure of either of these, the session is of no more use.
  Status Receive(std::span<const uint8_t> bytes);
  Status Produce(std::string& output);  // Appends what is to be sent.

  size_t open_calls() const { return streams_.size(); }
  // How much of its stream ids it has used, from 0 to 1. HTTP/2 never uses one twice.
  double ids_used() const;

 private:
  struct Callbacks;

  struct Stream {
    Outcome Finish(uint32_t reset_code);

    std::string request;
    size_t sent = 0;
    Done done;
    std::vector<uint8_t> response;
    std::optional<int> code;
    std::string reason;
    std::string message;
  };

  const std::string token_;
  const int32_t first_stream_id_;
  std::unordered_map<int32_t, Stream> streams_;
  nghttp2_session* session_ = nullptr;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_GRPC_SESSION_H_
