#include "daemon/transfer/transfers.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

// Well within the two seconds for which a peer repeats a request by default.
constexpr absl::Duration kPollInterval = absl::Milliseconds(100);
constexpr absl::Duration kCountingTimeout = absl::Milliseconds(250);

}  // namespace

Transfers::Transfers() : directory_(std::make_shared<Directory>()) {}

absl::StatusOr<EndpointHold> Transfers::Create(std::shared_ptr<Tenant> tenant,
                                               std::shared_ptr<Domain> domain,
                                               EndpointSettings settings) {
  const auto endpoint =
      std::make_shared<Endpoint>(std::move(tenant), std::move(domain), std::move(settings));
  RETURN_IF_ERROR(endpoint->Open());
  {
    const absl::MutexLock lock(&directory_->mu);
    directory_->endpoints[endpoint->id()] = endpoint;
  }
  // Holds have a count of their own, so that a listing or an event, which borrows the object, can
  // neither put off the closing nor be left to do it.
  return EndpointHold(endpoint.get(), [endpoint, directory = directory_](Endpoint*) {
    endpoint->Close();
    const absl::MutexLock lock(&directory->mu);
    directory->endpoints.erase(endpoint->id());
  });
}

void Transfers::Release(EndpointHold endpoint) {
  const std::weak_ptr<Endpoint> others = endpoint;
  endpoint = nullptr;
  endpoint = others.lock();
  if (endpoint == nullptr) return;
  endpoint->ServeUnattended();
  if (!endpoint->PollUnattended()) return;

  const absl::MutexLock lock(&mu_);
  polling_ = true;
  if (stopping_ || polling_thread_.joinable()) return;
  try {
    polling_thread_ = std::thread([this] { PollUnattended(); });
  } catch (const std::system_error& error) {
    Log(Severity::kWarning, "cannot start the thread that watches kept endpoints: %s",
        error.what());
  }
}

void Transfers::PollUnattended() {
  pthread_setname_np(pthread_self(), "kept-endpoints");
  const auto wanted = [this]() ABSL_SHARED_LOCKS_REQUIRED(mu_) { return polling_ || stopping_; };
  const absl::MutexLock lock(&mu_);
  while (true) {
    mu_.Await(absl::Condition(&wanted));
    if (mu_.AwaitWithTimeout(absl::Condition(&stopping_), kPollInterval)) return;
    polling_ = false;
    for (const std::shared_ptr<Endpoint>& endpoint : All()) polling_ |= endpoint->PollUnattended();
  }
}

void Transfers::BeginShutdown() {
  for (const std::shared_ptr<Endpoint>& endpoint : All()) endpoint->NoteClientEnded();
  std::thread thread;
  {
    const absl::MutexLock lock(&mu_);
    stopping_ = true;
    thread.swap(polling_thread_);
  }
  if (thread.joinable()) thread.join();
}

void Transfers::OnDeviceEvent(const DeviceEvent& event) {
  for (const std::shared_ptr<Endpoint>& endpoint : All()) {
    if (&endpoint->device() == event.device.get()) endpoint->OnDeviceEvent(event);
  }
}

void Transfers::CountPeerTraffic(const std::string& tenant) const {
  std::map<std::shared_ptr<Tenant>, std::vector<std::shared_ptr<Endpoint>>> wanted;
  for (std::shared_ptr<Endpoint>& endpoint : All()) {
    const std::shared_ptr<Tenant>& owner = endpoint->tenant();
    if (tenant.empty() || tenant == owner->name()) wanted[owner].push_back(std::move(endpoint));
  }
  Directory& shared = *directory_;
  for (auto& [owner, endpoints] : wanted) {
    // If the driver hangs, one task for each call would pile up behind it.
    if (const absl::MutexLock lock(&shared.mu); !shared.counting.insert(owner.get()).second)
      continue;
    owner->workers().Post([directory = directory_, endpoints = std::move(endpoints)] {
      for (const std::shared_ptr<Endpoint>& endpoint : endpoints) endpoint->CountPeerTraffic();
      const absl::MutexLock lock(&directory->mu);
      directory->counting.erase(endpoints.front()->tenant().get());
    });
  }
  const auto done = [&]() ABSL_SHARED_LOCKS_REQUIRED(shared.mu) {
    const auto pending = [&](const Tenant* each) {
      return tenant.empty() || tenant == each->name();
    };
    return std::ranges::none_of(shared.counting, pending);
  };
  const absl::MutexLock lock(&shared.mu);
  shared.mu.AwaitWithTimeout(absl::Condition(&done), kCountingTimeout);
}

std::vector<EndpointInfo> Transfers::List() const {
  std::vector<EndpointInfo> infos;
  for (const std::shared_ptr<Endpoint>& endpoint : All()) infos.push_back(endpoint->Describe());
  return infos;
}

std::vector<std::shared_ptr<Endpoint>> Transfers::All() const {
  std::vector<std::shared_ptr<Endpoint>> all;
  const absl::MutexLock lock(&directory_->mu);
  all.reserve(directory_->endpoints.size());
  for (const auto& [id, endpoint] : directory_->endpoints) all.push_back(endpoint);
  return all;
}

}  // namespace rdmareg
