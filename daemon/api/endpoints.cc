#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/printable.h"
#include "daemon/api/services.h"
#include "daemon/session/device_choice.h"
#include "daemon/session/host.h"
#include "proto/endpoints.pb.h"

namespace rdmareg {
namespace {

absl::StatusOr<Transport> Read(v1::Address::Transport transport) {
  if (transport == v1::Address::TRANSPORT_RC) return Transport::kRc;
  if (transport == v1::Address::TRANSPORT_UC) return Transport::kUc;
  return Error(Reason::kUnsupported, "transport %d is neither RC nor UC", transport);
}

absl::StatusOr<EndpointAddress> Read(const v1::Address& message) {
  EndpointAddress address = {.lid = message.lid(),
                             .qp_number = message.qp_number(),
                             .psn = message.psn(),
                             .mtu = message.mtu(),
                             .read_depth = message.read_depth(),
                             .epoch = message.epoch()};
  ASSIGN_OR_RETURN(address.transport, Read(message.transport()));
  if (!message.gid().empty() && message.gid().size() != address.gid.bytes.size()) {
    return Error(Reason::kInvalid, "the peer's GID has %d bytes; give 16", message.gid().size());
  }
  std::ranges::copy(message.gid(), address.gid.bytes.begin());
  return address;
}

absl::StatusOr<EndpointRequest> Read(const v1::CreateEndpointRequest& message) {
  const auto given = [](bool present, const v1::Setting& setting) {
    return present ? std::optional(setting.value()) : std::nullopt;
  };
  ASSIGN_OR_RETURN(const Transport transport, Read(message.transport()));
  return EndpointRequest{
      .transport = transport,
      .device = message.device(),
      .port = message.port(),
      .gid_index = given(message.has_gid_index(), message.gid_index()),
      .subnet = message.subnet(),
      .pkey = given(message.has_pkey(), message.pkey()),
      .psn = given(message.has_psn(), message.psn()),
      .mtu = message.mtu(),
      .traffic_class = given(message.has_traffic_class(), message.traffic_class()),
      .service_level = given(message.has_service_level(), message.service_level()),
      .hop_limit = message.hop_limit(),
      .ack_timeout_us = message.ack_timeout_us(),
      .retries = given(message.has_retries(), message.retries()),
      .rnr_delay_us = message.rnr_delay_us(),
      .rnr_retries = given(message.has_rnr_retries(), message.rnr_retries()),
      .send_entries = message.send_entries(),
      .receive_entries = message.receive_entries(),
      .label = message.label()};
}

void Write(const EndpointAddress& address, v1::Address& message) {
  message.set_transport(address.transport == Transport::kRc ? v1::Address::TRANSPORT_RC
                                                            : v1::Address::TRANSPORT_UC);
  message.set_gid(address.gid.bytes.data(), address.gid.bytes.size());
  message.set_lid(address.lid);
  message.set_qp_number(address.qp_number);
  message.set_psn(address.psn);
  message.set_mtu(address.mtu);
  message.set_read_depth(address.read_depth);
  message.set_epoch(address.epoch);
}

void Write(const Client& client, const Endpoint& endpoint, v1::Endpoint& message) {
  EndpointInfo info = endpoint.Describe();
  info.address.epoch = client.host().epoch;
  message.set_id(info.id);
  message.set_state(static_cast<v1::Endpoint::State>(info.state));
  if (!info.failure.ok()) {
    message.set_failure_reason(static_cast<uint32_t>(ReasonOf(info.failure)));
    message.set_failure(Printable(std::string(info.failure.message())));
  }
  message.set_device(info.device);
  message.set_port(info.port);
  message.set_gid_index(info.gid_index);
  Write(info.address, *message.mutable_address());
  if (info.peer) Write(*info.peer, *message.mutable_peer());
  message.set_path_mtu(info.path_mtu);
  message.set_max_gather(info.rules.max_gather);
  message.set_max_message(info.rules.max_bytes);
  message.set_lacks_atomics(!endpoint.device().caps().atomics);
}

absl::StatusOr<uint64_t> Send(Client& client, const std::vector<UniqueFd>& fds) {
  if (fds.empty()) return 0;
  std::vector<int> numbers(fds.size());
  std::ranges::transform(fds, numbers.begin(), &UniqueFd::get);
  return client.SendDescriptors(numbers);
}

absl::Status CreateQueue(Client& client, const v1::CreateQueueRequest& request,
                         v1::CreateQueueResponse& response) {
  std::vector<UniqueFd> fds;
  ASSIGN_OR_RETURN(const QueueId id, client.endpoints().CreateQueue(request.entries(), fds));
  const absl::StatusOr<uint64_t> sent = Send(client, fds);
  if (!sent.ok()) client.endpoints().CloseQueue(id).IgnoreError();
  response.set_id(id);
  response.set_descriptor_id(sent.value_or(0));
  return sent.status();
}

absl::Status CloseQueue(Client& client, const v1::CloseQueueRequest& request,
                        v1::CloseQueueResponse&) {
  return client.endpoints().CloseQueue(request.id());
}

absl::StatusOr<DeviceList> Candidates(Client& client, const std::string& selector) {
  if (selector.empty()) return OpenDevices(client);
  ASSIGN_OR_RETURN(std::shared_ptr<Device> device, OpenDevice(client, selector));
  return DeviceList{std::move(device)};
}

absl::Status CreateEndpoint(Client& client, const v1::CreateEndpointRequest& message,
                            v1::CreateEndpointResponse& response) {
  // It could destroy or redirect a queue pair of ours in its context while we use it.
  if (client.direct()) {
    return Error(Reason::kUnsupported,
                 "a client in direct mode makes its own queue pairs; for endpoints, connect a "
                 "second client without it");
  }
  ASSIGN_OR_RETURN(const EndpointRequest request, Read(message));
  ASSIGN_OR_RETURN(const DeviceList devices, Candidates(client, request.device));
  ASSIGN_OR_RETURN(EndpointSettings settings,
                   ChooseSettings(request, *client.tenant().policy(), devices));
  ASSIGN_OR_RETURN(std::shared_ptr<Domain> domain, client.domains().On(*settings.route.device));
  ASSIGN_OR_RETURN(const EndpointHold endpoint,
                   client.host().transfers.Create(client.state().tenant, std::move(domain),
                                                  std::move(settings)));
  return GiveEndpoint(client, endpoint, message.queue(), response);
}

absl::Status ConnectEndpoint(Client& client, const v1::ConnectEndpointRequest& request,
                             v1::Endpoint& response) {
  ASSIGN_OR_RETURN(const EndpointHold endpoint, client.endpoints().Find(request.id()));
  ASSIGN_OR_RETURN(const EndpointAddress peer, Read(request.peer()));
  if (endpoint->device().caps().provider == "soft" && peer.epoch != 0 &&
      peer.epoch != client.host().epoch) {
    return Error(Reason::kPeer,
                 "the peer's address is from another daemon, or from before a restart, and %s "
                 "reaches only its own daemon's endpoints; use one daemon, a real NIC, or `listen` "
                 "and `dial`, which fall back to TCP",
                 endpoint->device().name());
  }
  RETURN_IF_ERROR(endpoint->Connect(peer));
  if (AuditLog& audit = client.tenant().audit(); audit.Admit(AuditLog::Event::kGrant)) {
    audit.Write(AuditLog::Event::kGrant, {{"client", std::to_string(client.id())},
                                          {"pid", std::to_string(client.peer().pid)},
                                          {"endpoint", std::to_string(endpoint->id())},
                                          {"device", endpoint->device().name()},
                                          {"peer", peer.gid.ToString()}});
  }
  Write(client, *endpoint, response);
  return absl::OkStatus();
}

absl::Status ResetEndpoint(Client& client, const v1::EndpointRequest& request,
                           v1::Endpoint& response) {
  ASSIGN_OR_RETURN(const EndpointHold endpoint, client.endpoints().Find(request.id()));
  RETURN_IF_ERROR(endpoint->Reset());
  Write(client, *endpoint, response);
  return absl::OkStatus();
}

absl::Status QueryEndpoint(Client& client, const v1::EndpointRequest& request,
                           v1::Endpoint& response) {
  ASSIGN_OR_RETURN(const EndpointHold endpoint, client.endpoints().Find(request.id()));
  Write(client, *endpoint, response);
  return absl::OkStatus();
}

absl::Status CloseEndpoint(Client& client, const v1::EndpointRequest& request,
                           v1::CloseEndpointResponse&) {
  return client.endpoints().Close(request.id());
}

}  // namespace

absl::Status GiveEndpoint(Client& client, const EndpointHold& endpoint, QueueId queue,
                          v1::CreateEndpointResponse& response) {
  ASSIGN_OR_RETURN(const std::vector<UniqueFd> fds, client.endpoints().Adopt(endpoint, queue));
  const absl::StatusOr<uint64_t> sent = Send(client, fds);
  if (!sent.ok()) client.endpoints().Close(endpoint->id()).IgnoreError();
  Write(client, *endpoint, *response.mutable_endpoint());
  response.set_descriptor_id(sent.value_or(0));
  return sent.status();
}

void AddEndpointsService(Router& router) {
  router.Add("Endpoints.CreateQueue", CreateQueue);
  router.Add("Endpoints.CloseQueue", CloseQueue, Router::Kind::kRelease);
  router.Add("Endpoints.CreateEndpoint", CreateEndpoint);
  router.Add("Endpoints.ConnectEndpoint", ConnectEndpoint);
  router.Add("Endpoints.ResetEndpoint", ResetEndpoint, Router::Kind::kRelease);
  router.Add("Endpoints.QueryEndpoint", QueryEndpoint);
  router.Add("Endpoints.CloseEndpoint", CloseEndpoint, Router::Kind::kRelease);
}

}  // namespace rdmareg
