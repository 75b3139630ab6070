#include "daemon/ctl/call.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/proto_buffer_reader.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <cstdlib>

#include "absl/time/clock.h"
#include "base/packet.h"
#include "base/unique_fd.h"
#include "daemon/support/error.h"
#include "proto/registry.pb.h"

namespace rdmareg::ctl {
namespace {

absl::Status NotAllowed(const std::string& path) {
  return Error(Reason::kDenied, "%s is for root and the daemon's own user; try again with sudo",
               path);
}

// gRPC could connect by itself, but would not tell a missing daemon from a missing permission.
absl::StatusOr<UniqueFd> Connect(const std::string& path, int type = SOCK_STREAM) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return Error(Reason::kInvalid, "%s is too long for a socket; check --runtime-dir", path);
  }
  path.copy(address.sun_path, path.size());

  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd && connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) {
    return fd;
  }
  const int error = errno;
  if (error == EACCES || error == EPERM) return NotAllowed(path);
  if (error == ENOENT || error == ECONNREFUSED) {
    return Error(Reason::kUnavailable,
                 "no daemon listens on %s; start rdmaregd, or name its directory with "
                 "--runtime-dir",
                 path);
  }
  return SystemError(Reason::kUnavailable, error, "cannot connect to " + path);
}

// The file belongs to the daemon's user. SO_PEERCRED would name systemd, if that made the socket.
bool MayAsk(const std::string& path) {
  struct stat file {};
  return geteuid() == 0 || (stat(path.c_str(), &file) == 0 && file.st_uid == geteuid());
}

// On the wire a unary call is a stream of one answer, so this serves both kinds.
grpc::Status Exchange(UniqueFd socket, grpc::ClientContext& context, const std::string& method,
                      const google::protobuf::Message& request,
                      google::protobuf::Message& response) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  grpc::GenericStub stub(
      grpc::CreateCustomInsecureChannelFromFd("localhost", socket.Release(), arguments));
  grpc::CompletionQueue queue;
  const auto done = [&queue] {
    void* tag = nullptr;
    bool ok = false;
    return queue.Next(&tag, &ok) && ok;
  };

  const auto call = stub.PrepareCall(&context, "/rdmareg.v1." + method, &queue);
  call->StartCall(&queue);
  if (done()) {
    const grpc::Slice bytes(request.SerializeAsString());
    call->WriteLast(grpc::ByteBuffer(&bytes, 1), {}, &queue);
    done();
  }
  bool readable = true;
  for (grpc::ByteBuffer part; call->Read(&part, &queue), done();) {
    grpc::ProtoBufferReader reader(&part);
    google::protobuf::io::CodedInputStream input(&reader);
    readable = readable && response.MergeFromCodedStream(&input);
  }
  grpc::Status status;
  call->Finish(&status, &queue);
  done();
  return readable ? status : grpc::Status(grpc::StatusCode::INTERNAL, "its answer is malformed");
}

// `method` has its service in front, and `token` is empty on admin.sock.
absl::Status CallOn(UniqueFd socket, const std::string& path, const std::string& token,
                    const Context& context, const std::string& method,
                    const google::protobuf::Message& request, google::protobuf::Message& response) {
  grpc::ClientContext call;
  if (!token.empty()) call.AddMetadata(proto::kTokenMetadata, token);
  call.set_deadline(absl::ToChronoTime(absl::Now() + context.timeout));
  const grpc::Status status = Exchange(std::move(socket), call, method, request, response);
  if (status.ok()) return absl::OkStatus();

  const auto& trailers = call.GetServerTrailingMetadata();
  if (const auto reason = trailers.find(proto::kReasonMetadata); reason != trailers.end()) {
    return MakeError(ReasonFromName({reason->second.data(), reason->second.size()}),
                     status.error_message());
  }
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) {
    return Error(Reason::kTimeout,
                 "the daemon at %s did not answer within %s; see its log, or raise --timeout", path,
                 absl::FormatDuration(context.timeout));
  }
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) {
    return Error(Reason::kUnsupported, "the running daemon is too old for %s; restart it", method);
  }
  return Error(Reason::kUnavailable, "the call to the daemon at %s failed: %s; see its log", path,
               status.error_message());
}

// Becomes a client for as long as `socket` is open, and returns its token.
absl::StatusOr<std::string> ShakeHands(int socket, absl::Duration timeout) {
  SendPacket(socket, proto::Bytes(proto::Hello()));  // A refusal may have come already.
  pollfd answer = {socket, POLLIN};
  poll(&answer, 1, static_cast<int>(absl::ToInt64Milliseconds(std::min(timeout, absl::Hours(24)))));
  std::byte buffer[proto::kMaxFrameBytes];
  Packet packet = ReceivePacket(socket, buffer);
  if (packet.error == ECONNRESET) packet = ReceivePacket(socket, buffer);
  if (const auto welcome = proto::Parse<proto::Welcome>(packet.bytes)) {
    return std::string(welcome->token, sizeof welcome->token);
  }
  if (!proto::Parse<proto::Refusal>(packet.bytes)) {
    return Error(Reason::kUnavailable, "the daemon did not answer; see its log");
  }
  const std::span<const std::byte> why = packet.bytes.subspan(sizeof(proto::Refusal));
  return Error(Reason::kDenied, "%s; or try again with sudo",
               std::string(reinterpret_cast<const char*>(why.data()), why.size()));
}

absl::Status CallAsClient(const std::string& directory, const Context& context,
                          const std::string& method, const google::protobuf::Message& request,
                          google::protobuf::Message& response) {
  ASSIGN_OR_RETURN(const UniqueFd session, Connect(directory + "/fd.sock", SOCK_SEQPACKET));
  ASSIGN_OR_RETURN(const std::string token, ShakeHands(session.get(), context.timeout));
  const std::string path = directory + "/rpc.sock";
  ASSIGN_OR_RETURN(UniqueFd socket, Connect(path));
  v1::InspectRequest inspect;
  inspect.set_method(method);
  inspect.set_request(request.SerializeAsString());
  v1::InspectResponse answer;
  RETURN_IF_ERROR(
      CallOn(std::move(socket), path, token, context, "Registry/Inspect", inspect, answer));
  if (response.ParseFromString(answer.response())) return absl::OkStatus();
  return Error(Reason::kProtocol, "the answer of the daemon at %s is malformed", path);
}

}  // namespace

absl::Status CallDaemon(const Context& context, const std::string& method,
                        const google::protobuf::Message& request,
                        google::protobuf::Message& response) {
  const std::string path = context.runtime_dir + "/admin.sock";
  absl::StatusOr<UniqueFd> socket = Connect(path);
  // The daemon would hang up on another user without a word.
  if (socket.ok() && !MayAsk(path)) socket = NotAllowed(path);
  if (socket.ok()) {
    return CallOn(*std::move(socket), path, "", context, "Admin/" + method, request, response);
  }

  // A container has only its own directory.
  const char* const own = context.runtime_dir == proto::kDefaultRuntimeDirectory
                              ? std::getenv("RDMAREG_DIR")  // NOLINT(concurrency-mt-unsafe)
                              : nullptr;
  const bool reads = method.starts_with("Get") || method.starts_with("List");
  if (!reads || (own == nullptr && ReasonOf(socket.status()) != Reason::kDenied)) {
    return socket.status();
  }
  const absl::Status inspected = CallAsClient(
      own != nullptr ? own : context.runtime_dir + "/client", context, method, request, response);
  const bool no_other_way = ReasonOf(inspected) == Reason::kUnsupported ||
                            (own == nullptr && ReasonOf(inspected) == Reason::kUnavailable);
  return no_other_way ? socket.status() : inspected;
}

}  // namespace rdmareg::ctl
