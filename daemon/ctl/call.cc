#include "daemon/ctl/call.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/proto_buffer_reader.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>

#include "absl/time/clock.h"
#include "base/unique_fd.h"
#include "daemon/support/error.h"

namespace rdmareg::ctl {
namespace {

absl::Status NotAllowed(const std::string& path) {
  return Error(Reason::kDenied, "%s is for root and the daemon's own user; try again with sudo",
               path);
}

// gRPC could connect by itself, but would not tell a missing daemon from a missing permission.
absl::StatusOr<UniqueFd> Connect(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return Error(Reason::kInvalid, "%s is too long for a socket; check --runtime-dir", path);
  }
  path.copy(address.sun_path, path.size());

  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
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

bool MayAsk(int socket) {
  ucred daemon{};
  socklen_t size = sizeof daemon;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &daemon, &size);
  return geteuid() == 0 || geteuid() == daemon.uid;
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

  const auto call = stub.PrepareCall(&context, "/rdmareg.v1.Admin/" + method, &queue);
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

}  // namespace

absl::Status CallDaemon(const Context& context, const std::string& method,
                        const google::protobuf::Message& request,
                        google::protobuf::Message& response) {
  const std::string path = context.runtime_dir + "/admin.sock";
  ASSIGN_OR_RETURN(UniqueFd socket, Connect(path));
  const bool may_ask = MayAsk(socket.get());

  grpc::ClientContext call;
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
  // The daemon hangs up on other users without a word.
  if (!may_ask) return NotAllowed(path);
  return Error(Reason::kUnavailable, "the call to the daemon at %s failed: %s; see its log", path,
               status.error_message());
}

}  // namespace rdmareg::ctl
