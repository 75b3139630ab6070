// The main job as another project would do it: memory is registered, and a write lands in it.
#include <cstdio>
#include <cstring>
#include <rdmareg.hpp>

int main() {
  constexpr char kText[] = "moved by RDMA";
  rdmareg::Client client = rdmareg::Client::Connect().value();
  rdmareg::Lease source = client.Allocate(sizeof kText).value();
  rdmareg::Lease target =
      client.Allocate(sizeof kText, {.access = RDMAREG_ACCESS_REMOTE_WRITE}).value();
  std::memcpy(source.data(), kText, sizeof kText);

  rdmareg::Endpoint sender = rdmareg::Endpoint::Create(client).value();
  rdmareg::Endpoint receiver = rdmareg::Endpoint::Create(client).value();
  sender.Connect(receiver.address().value()).Raise();
  receiver.Connect(sender.address().value()).Raise();
  sender.Write(source, rdmareg::Remote::Of(target).value()).Raise();
  sender.Await().status().Raise();
  std::printf("%s %s\n", rdmareg_version(), reinterpret_cast<const char*>(target.data()));
}
