#include "daemon/service/peer_socket.h"

#include <csignal>
#include <ctime>
#include <string>

#include "base/packet.h"
#include "base/printable.h"
#include "daemon/support/error.h"
#include "proto/frames.h"

namespace rdmareg {

void CloseRefused(UniqueFd socket) {
  struct sigaction interrupt {};
  interrupt.sa_handler = [](int) {};
  interrupt.sa_flags = SA_RESTART;
  sigaction(SIGRTMIN, &interrupt, nullptr);

  sigevent target{};
  target.sigev_notify = SIGEV_THREAD_ID;
  target.sigev_signo = SIGRTMIN;
  target._sigev_un._tid = gettid();  // glibc has no name for this field before 2.41.
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &target, &timer) != 0) return;
  constexpr timespec kPatience{.tv_nsec = 200'000};
  constexpr itimerspec kRepeating{.it_interval = kPatience, .it_value = kPatience};
  timer_settime(timer, 0, &kRepeating, nullptr);
  socket.Reset();
  timer_delete(timer);
}

void SendRefusal(int socket, const absl::Status& why) {
  const proto::Refusal refusal{.reason = static_cast<uint32_t>(ReasonOf(why))};
  std::string frame(reinterpret_cast<const char*>(&refusal), sizeof refusal);
  frame += Printable(std::string(why.message())).substr(0, proto::kMaxFrameBytes - sizeof refusal);
  SendPacket(socket, std::as_bytes(std::span(frame)));
}

}  // namespace rdmareg
