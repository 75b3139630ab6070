// What a trip to the daemon costs.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <thread>
#include <vector>

#include "base/mapping.h"
#include "tests/bench/rows.h"

namespace rdmareg::bench {
namespace {

constexpr int kCalls = 1'000;
const RegisterOptions kWritable{.access = RDMAREG_ACCESS_REMOTE_WRITE};

// Microseconds for each of kCalls registrations of a buffer that the daemon has not seen.
std::vector<double> TimeMisses(Client& client) {
  std::vector<double> times;
  for (int i = 0; i < kCalls; ++i) {
    const UniqueFd fd = NewMemfd(PageSize());
    Lease lease;
    times.push_back(
        1e6 * Seconds([&] { lease = *client.RegisterFd(fd.get(), 0, PageSize(), kWritable); }));
  }
  return times;
}

void Next(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  Require(queue.Next(&tag, &ok) && ok, "a gRPC operation failed");
}

// gRPC at its quickest: one thread on each side, and no protobuf.
void ServeEmptyCalls(const std::string& address) {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials());
  builder.RegisterAsyncGenericService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  while (true) {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream(&context);
    grpc::ByteBuffer message;
    service.RequestCall(&context, &stream, queue.get(), queue.get(), &context);
    Next(*queue);
    stream.Read(&message, &context);
    Next(*queue);
    stream.WriteAndFinish(message, {}, grpc::Status::OK, &context);
    Next(*queue);
  }
}

double TimeEmptyCall(grpc::GenericStub& stub, grpc::CompletionQueue& queue) {
  return 1e6 * Seconds([&] {
           grpc::ClientContext context;
           context.set_wait_for_ready(true);
           const grpc::Slice nothing;
           grpc::ByteBuffer message(&nothing, 1);
           grpc::Status status;
           const auto call = stub.PrepareUnaryCall(&context, "/bench/Empty", message, &queue);
           call->StartCall();
           call->Finish(&message, &status, &context);
           Next(queue);
           Require(status.ok(), "the empty call failed");
         });
}

}  // namespace

void MissOne() {
  const std::string address = "unix-abstract:rdmareg-bench-" + std::to_string(getpid());
  const Child server([&] { ServeEmptyCalls(address); });
  grpc::GenericStub stub(grpc::CreateChannel(address, grpc::InsecureChannelCredentials()));
  grpc::CompletionQueue queue;
  Client client = *Client::Connect();
  const auto peer = [&] {
    std::vector<double> times(kCalls);
    for (double& time : times) time = TimeEmptyCall(stub, queue);
    return Quantile(times, 0.5);
  };
  Compare(
      "miss_one", "us", 11, [&] { return Quantile(TimeMisses(client), 0.5); },
      [&] { return server.While(peer); });
}

// The other tenant registers and releases as fast as it can, from four clients.
void Neighbour() {
  const Child flood([] {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([] {
        const std::string directory = std::getenv("RDMAREG_DIR") + std::string("/../tenants/other");
        Client client = *Client::Connect({.directory = directory});
        while (true) TimeMisses(client);
      });
    }
  });
  Client client = *Client::Connect();
  const auto tail = [&] { return Quantile(TimeMisses(client), 0.99); };
  Compare(
      "neighbour", "us", 11, [&] { return flood.While(tail); }, tail);
}

}  // namespace rdmareg::bench
