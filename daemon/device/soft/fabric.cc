#include "daemon/device/soft/fabric.h"

#include <pthread.h>

#include <random>
#include <system_error>

#include "absl/time/clock.h"
#include "daemon/support/log.h"

namespace rdmareg {

ABSL_CONST_INIT absl::Mutex Fabric::mu(absl::kConstInit);

std::shared_ptr<Fabric> Fabric::Get() {
  static auto& current = *new std::weak_ptr<Fabric>;
  const absl::MutexLock lock(&mu);
  std::shared_ptr<Fabric> fabric = current.lock();
  if (!fabric) current = fabric = std::shared_ptr<Fabric>(new Fabric);
  return fabric;
}

// Numbers start at random, so that an address from another daemon is unlikely to be one of ours.
Fabric::Fabric() : last_number_(std::random_device()()) {}

Fabric::~Fabric() {
  {
    const absl::MutexLock lock(&mu);
    stopping_ = true;
    changed_.Signal();
  }
  if (timer_.joinable()) timer_.join();
}

uint32_t Fabric::Attach(Node* node) {
  constexpr uint32_t kMulticast = 0xffffff;  // It is reserved, like 0 and 1.
  do {
    last_number_ = (last_number_ + 1) % kMulticast;
  } while (last_number_ < 2 || !nodes_.emplace(last_number_, node).second);
  return last_number_;
}

Fabric::Node* Fabric::Find(uint32_t number) const {
  const auto found = nodes_.find(number);
  return found == nodes_.end() ? nullptr : found->second;
}

void Fabric::AdvanceAll() {
  for (const auto& [number, node] : nodes_) node->Advance();
}

bool Fabric::AdvanceAt(absl::Time time, Node* node) {
  try {
    if (!timer_.joinable()) timer_ = std::thread([this] { RunTimers(); });
  } catch (const std::system_error& error) {
    Log(Severity::kWarning, "soft cannot start its timer, so it will not retry: %s", error.what());
    return false;
  }
  const auto added = timers_.emplace(time, node).first;
  if (added == timers_.begin()) changed_.Signal();
  return true;
}

void Fabric::RunTimers() {
  pthread_setname_np(pthread_self(), "soft-timer");
  const absl::MutexLock lock(&mu);
  while (!stopping_) {
    const absl::Time next = timers_.empty() ? absl::InfiniteFuture() : timers_.begin()->first;
    if (next > absl::Now()) {
      changed_.WaitWithDeadline(&mu, next);
    } else {
      timers_.extract(timers_.begin()).value().second->Advance();
    }
  }
}

}  // namespace rdmareg
