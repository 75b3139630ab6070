#include "daemon/transfer/transfers.h"

#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {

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

void Transfers::OnDeviceEvent(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  for (const std::shared_ptr<Endpoint>& endpoint : All()) {
    if (&endpoint->device() != event.device.get()) continue;
    if (event.kind == Kind::kFatal || event.kind == Kind::kRemoved) {
      endpoint->Fail(MakeError(Reason::kDevice, event.what));
    } else if (event.kind == Kind::kQueuePairError && event.queue_pair_tag == endpoint->id()) {
      endpoint->Fail(MakeError(Reason::kPeer, event.what));
    } else if (event.kind == Kind::kAddressChange) {
      endpoint->CheckAddress();
    }
    // A port that goes down fails nothing by itself: RC rides out a short outage.
  }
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
