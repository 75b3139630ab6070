#include "client/wire/grpc_session.h"

#include <nghttp2/nghttp2.h>

#include <charconv>
#include <new>
#include <string_view>
#include <utility>

#include "base/printable.h"
#include "proto/frames.h"

namespace rdmareg::client {
namespace {

constexpr size_t kMaxResponseBytes = 64 << 20;

// gRPC's own codes, for failures that come without a reason of ours.
constexpr int kDeadlineExceeded = 4;
constexpr int kResourceExhausted = 8;
constexpr int kUnimplemented = 12;
constexpr int kUnavailable = 14;
constexpr int kCancelled = 1;

Reason ReasonOfCode(int code) {
  switch (code) {
    case kDeadlineExceeded:
      return Reason::kTimeout;
    case kResourceExhausted:
      return Reason::kExhausted;
    case kUnimplemented:
      return Reason::kUnsupported;
    case kCancelled:  // We never cancel, so the server is shutting down.
    case kUnavailable:
      return Reason::kUnavailable;
    default:
      return Reason::kInternal;
  }
}

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* const digits = text.data() + i + 1;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

nghttp2_nv Header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(),
          NGHTTP2_NV_FLAG_NO_COPY_NAME | NGHTTP2_NV_FLAG_NO_COPY_VALUE};
}

Status Broken(ssize_t error) {
  return Fail(Reason::kProtocol, "HTTP/2 with the daemon failed: %s",
              nghttp2_strerror(static_cast<int>(error)));
}

}  // namespace

struct GrpcSession::Callbacks {
  // Runs `body` on the stream, if it is one of ours. No exception may pass through nghttp2.
  template <typename Body>
  static int With(void* self, int32_t id, Body body) noexcept {
    auto& streams = static_cast<GrpcSession*>(self)->streams_;
    const auto found = streams.find(id);
    try {
      return found == streams.end() ? 0 : body(found->second);
    } catch (const std::exception&) {
      return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
  }

  static ssize_t ReadRequest(nghttp2_session*, int32_t id, uint8_t* out, size_t room,
                             uint32_t* flags, nghttp2_data_source*, void* self) {
    return With(self, id, [&](Stream& stream) {
      const size_t count = stream.request.copy(reinterpret_cast<char*>(out), room, stream.sent);
      stream.sent += count;
      if (stream.sent == stream.request.size()) *flags |= NGHTTP2_DATA_FLAG_EOF;
      return static_cast<int>(count);
    });
  }

  static int OnHeader(nghttp2_session*, const nghttp2_frame* frame, const uint8_t* name_bytes,
                      size_t name_size, const uint8_t* value_bytes, size_t value_size, uint8_t,
                      void* self) {
    return With(self, frame->hd.stream_id, [&](Stream& stream) {
      const std::string_view name(reinterpret_cast<const char*>(name_bytes), name_size);
      const std::string_view value(reinterpret_cast<const char*>(value_bytes), value_size);
      if (name == "grpc-status") {
        int code = -1;
        std::from_chars(value.data(), value.data() + value.size(), code);
        stream.code = code;
      } else if (name == "grpc-message") {
        stream.message = value;
      } else if (name == proto::kReasonMetadata) {
        stream.reason = value;
      }
      return 0;
    });
  }

  static int OnData(nghttp2_session*, uint8_t, int32_t id, const uint8_t* data, size_t size,
                    void* self) {
    return With(self, id, [&](Stream& stream) -> int {
      if (stream.response.size() + size > kMaxResponseBytes) return NGHTTP2_ERR_CALLBACK_FAILURE;
      stream.response.insert(stream.response.end(), data, data + size);
      return 0;
    });
  }

  static int OnClose(nghttp2_session*, int32_t id, uint32_t reset_code, void* self) {
    return With(self, id, [&](Stream& stream) {
      stream.done(stream.Finish(reset_code));
      static_cast<GrpcSession*>(self)->streams_.erase(id);
      return 0;
    });
  }
};

GrpcSession::Outcome GrpcSession::Stream::Finish(uint32_t reset_code) {
  if (!code) {
    return Fail(Reason::kUnavailable, "the daemon dropped the call (%s)",
                nghttp2_http2_strerror(reset_code));
  }
  if (*code == 0) return std::move(response);
  const Reason named = reason.empty() ? Reason::kOk : ReasonFromName(reason);
  std::string text = Printable(PercentDecode(message));
  if (text.empty()) {
    text = *code == kUnimplemented ? "the daemon lacks this call; upgrade it"
                                   : Format("the daemon failed with gRPC status %d", *code);
  }
  return Status(named == Reason::kOk ? ReasonOfCode(*code) : named, std::move(text));
}

GrpcSession::GrpcSession(std::string token, int32_t first_stream_id)
    : token_(std::move(token)), first_stream_id_(first_stream_id) {
  nghttp2_session_callbacks* callbacks = nullptr;
  nghttp2_option* options = nullptr;
  if (nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&options) == 0) {
    nghttp2_session_callbacks_set_on_header_callback(callbacks, Callbacks::OnHeader);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, Callbacks::OnData);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, Callbacks::OnClose);
    nghttp2_option_set_peer_max_concurrent_streams(options, proto::kMaxConcurrentCalls);
    // HTTP's rules would reject a message that ends in a space; we judge by grpc-status alone.
    nghttp2_option_set_no_http_messaging(options, 1);
    if (nghttp2_session_client_new2(&session_, callbacks, this, options) != 0) session_ = nullptr;
  }
  nghttp2_option_del(options);
  nghttp2_session_callbacks_del(callbacks);
  if (session_ == nullptr) throw std::bad_alloc();
  nghttp2_session_set_next_stream_id(session_, first_stream_id);

  // With the windows wide open, no reply waits for an update from us.
  const nghttp2_settings_entry settings[] = {
      {NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
      {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, NGHTTP2_MAX_WINDOW_SIZE}};
  nghttp2_submit_settings(session_, NGHTTP2_FLAG_NONE, settings, std::size(settings));
  nghttp2_session_set_local_window_size(session_, NGHTTP2_FLAG_NONE, 0, NGHTTP2_MAX_WINDOW_SIZE);
}

GrpcSession::~GrpcSession() { nghttp2_session_del(session_); }

double GrpcSession::ids_used() const {
  const double used = nghttp2_session_get_next_stream_id(session_) - first_stream_id_;
  return used / (INT32_MAX - first_stream_id_);
}

Status GrpcSession::Start(const char* path, std::string body, Done done) {
  // There is no grpc-timeout: the daemon must finish and answer even when we have stopped waiting,
  // or we could not tell what it had done.
  const nghttp2_nv headers[] = {Header(":method", "POST"),
                                Header(":scheme", "http"),
                                Header(":path", path),
                                Header(":authority", "rdmareg"),
                                Header("te", "trailers"),
                                Header("content-type", "application/grpc"),
                                Header(proto::kTokenMetadata, token_)};
  const nghttp2_data_provider provider{.read_callback = Callbacks::ReadRequest};
  const int32_t id =
      nghttp2_submit_request(session_, nullptr, headers, std::size(headers), &provider, nullptr);
  if (id < 0) return Broken(id);
  streams_[id] = {.request = std::move(body), .done = std::move(done)};
  return {};
}

Status GrpcSession::Receive(std::span<const uint8_t> bytes) {
  const ssize_t used = nghttp2_session_mem_recv(session_, bytes.data(), bytes.size());
  return used < 0 ? Broken(used) : Status();
}

Status GrpcSession::Produce(std::string& output) {
  const uint8_t* data = nullptr;
  while (const ssize_t size = nghttp2_session_mem_send(session_, &data)) {
    if (size < 0) return Broken(size);
    output.append(reinterpret_cast<const char*>(data), size);
  }
  if (nghttp2_session_want_read(session_) != 0) return {};
  return Fail(Reason::kUnavailable, "the daemon ended or garbled the HTTP/2 session");
}

}  // namespace rdmareg::client
