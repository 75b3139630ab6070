#include "client/nccl/session.h"

#include <optional>
#include <utility>

#include "client/nccl/errors.h"

namespace rdmareg::nccl {

void ReleaseLease(rdmareg_lease* lease) {
  if (rdmareg_release(lease) == RDMAREG_BUSY) rdmareg_release_deferred(lease);
}

Result<std::shared_ptr<Session>> Session::Open(const Settings& settings) {
  rdmareg_client* client = nullptr;
  RETURN_IF_FAILED(Status::Of(rdmareg_connect(nullptr, &client)));
  return std::shared_ptr<Session>(new Session(settings, client));
}

rdmareg_register_options Session::MessageOptions(const char* const* device,
                                                 const char* label) const {
  // Relaxed ordering is safe because a completion, not a later write, announces each message.
  return {.size = sizeof(rdmareg_register_options),
          .access = RDMAREG_ACCESS_REMOTE_WRITE,
          .flags = settings_.relaxed_ordering ? uint32_t{RDMAREG_RELAXED_ORDERING} : 0,
          .devices = device,
          .device_count = 1,
          .label = label};
}

Result<HostBuffer> Session::Allocate(size_t size, const rdmareg_register_options& options) const {
  rdmareg_lease* lease = nullptr;
  RETURN_IF_FAILED(Status::Of(rdmareg_allocate(client(), size, &options, &lease)));
  HostBuffer buffer{OwnedLease(lease)};
  auto info = detail::Sized<rdmareg_lease_info>();
  RETURN_IF_FAILED(Status::Of(rdmareg_lease_get_info(lease, &info)));
  buffer.data = static_cast<std::byte*>(info.pointer);
  return buffer;
}

Result<HostBuffer> Session::AllocateLocal(const Nic& nic, size_t size, const char* label) const {
  const char* const device = nic.device.c_str();
  return Allocate(size, {.size = sizeof(rdmareg_register_options),
                         .access = RDMAREG_ACCESS_LOCAL_WRITE,
                         .devices = &device,
                         .device_count = 1,
                         .label = label});
}

Result<QueuePair> Session::CreateQueuePair(const Nic& nic, int traffic_class, uint32_t sends,
                                           uint32_t receives, const std::string& label) const {
  // Receives are posted far ahead. Should they run out even so, the peer tries again after the
  // shortest delay that there is, and never gives up.
  rdmareg_endpoint_options options{.size = sizeof options,
                                   .device = nic.device.c_str(),
                                   .label = label.c_str(),
                                   .port = nic.port,
                                   .ack_timeout_us = settings_.ack_timeout_us,
                                   .rnr_delay_us = 10,
                                   .send_entries = sends,
                                   .receive_entries = receives};
  const auto give = [&options](uint32_t bit, uint32_t& field, std::optional<uint32_t> value) {
    if (!value) return;
    options.given |= bit;
    field = *value;
  };
  give(RDMAREG_GIVEN_RNR_RETRIES, options.rnr_retries, 7);
  give(RDMAREG_GIVEN_RETRIES, options.retries, settings_.retries);
  // InfiniBand's name for a class of traffic is the service level.
  if (traffic_class != kNoTrafficClass && nic.infiniband) {
    give(RDMAREG_GIVEN_SERVICE_LEVEL, options.service_level, traffic_class);
  } else if (traffic_class != kNoTrafficClass) {
    give(RDMAREG_GIVEN_TRAFFIC_CLASS, options.traffic_class, traffic_class);
  }
  give(RDMAREG_GIVEN_TRAFFIC_CLASS, options.traffic_class, settings_.traffic_class);
  give(RDMAREG_GIVEN_SERVICE_LEVEL, options.service_level, settings_.service_level);
  // Jobs set the index for RoCE, and NCCL ignores it elsewhere.
  if (!nic.infiniband) give(RDMAREG_GIVEN_GID_INDEX, options.gid_index, settings_.gid_index);

  QueuePair pair{.address = detail::Sized<rdmareg_address>()};
  rdmareg_endpoint* endpoint = nullptr;
  RETURN_IF_FAILED(Status::Of(rdmareg_endpoint_create(client(), &options, &endpoint)));
  pair.endpoint.reset(endpoint);
  rdmareg_queue* queue = nullptr;
  RETURN_IF_FAILED(Status::Of(rdmareg_endpoint_queue(endpoint, &queue)));
  pair.completions.reset(queue);
  RETURN_IF_FAILED(Status::Of(rdmareg_endpoint_address(endpoint, &pair.address)));
  return pair;
}

}  // namespace rdmareg::nccl
