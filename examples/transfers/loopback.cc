// Moves pages between two endpoints of one process, then counts them with an atomic.
#include <array>
#include <cstring>
#include <iostream>
#include <rdmareg.hpp>
#include <string_view>

namespace {

std::string_view Text(const rdmareg::Lease& lease, uint64_t length) {
  return {reinterpret_cast<const char*>(lease.data()), length};
}

void Run() {
  auto client = rdmareg::Client::Connect().value();
  auto source = client.Allocate(12).value();
  auto target = client.Allocate(12, {.access = RDMAREG_ACCESS_REMOTE_WRITE}).value();
  auto inbox = client.Allocate(RDMAREG_MAX_NOTICE).value();
  std::memcpy(source.data(), "two one ten ", source.length());

  // Between hosts, the serial forms would travel over any channel that the two share.
  auto sender = rdmareg::Endpoint::Create(client, {.near = &source}).value();
  auto receiver = rdmareg::Endpoint::Create(client, {.near = &target}).value();
  sender.Connect(*rdmareg::Address::Parse(*receiver.address()->Serialize())).Raise();
  receiver.Connect(*rdmareg::Address::Parse(*sender.address()->Serialize())).Raise();
  const auto remote = rdmareg::Remote::Parse(*rdmareg::Remote::Of(target)->Serialize()).value();

  receiver.Receive(inbox).Raise();
  sender.WritePages({{source, remote, {0, 4, 8}, {4, 0, 8}, 4}}, {.tag = 1, .notice = "in order"})
      .Raise();
  std::array<rdmareg::Completion, 1> arrived{};
  receiver.queue()->Wait(arrived.data(), arrived.size()).value();
  arrived[0].status().Raise();
  std::cout << Text(target, target.length()) << Text(inbox, arrived[0].bytes) << '\n';

  auto counter = client.Allocate(8, {.access = RDMAREG_ACCESS_REMOTE_ATOMIC}).value();
  sender
      .FetchAdd({inbox, 0, 8}, *rdmareg::Remote::Of(counter), 0, sender.Await(1)->bytes, {.tag = 2})
      .Raise();
  sender.Await(2).value();
  uint64_t count = 0;
  std::memcpy(&count, counter.data(), sizeof count);
  std::cout << count << " bytes\n";
}

}  // namespace

int main() {
  try {
    Run();
  } catch (const rdmareg::Exception& failure) {
    std::cerr << rdmareg_reason_name(failure.reason()) << ": " << failure.what() << '\n';
    return 1;
  }
}
