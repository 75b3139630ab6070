#include "client/wire/endpoints.h"

#include <array>
#include <cstring>
#include <list>
#include <utility>

#include "base/printable.h"
#include "client/wire/message.h"
#include "proto/endpoints.pb-c.h"
#include "proto/names.pb-c.h"

namespace rdmareg::client::wire {
namespace {

using EndpointMethod = Method<Rdmareg__V1__Endpoint>;
using NewEndpointMethod = Method<Rdmareg__V1__CreateEndpointResponse>;

constexpr Method<Rdmareg__V1__CreateQueueResponse> kCreateQueue{
    "/rdmareg.v1.Endpoints/CreateQueue", &rdmareg__v1__create_queue_response__descriptor};
constexpr Method<Rdmareg__V1__CloseQueueResponse> kCloseQueue{
    "/rdmareg.v1.Endpoints/CloseQueue", &rdmareg__v1__close_queue_response__descriptor};
constexpr NewEndpointMethod kCreateEndpoint{"/rdmareg.v1.Endpoints/CreateEndpoint",
                                            &rdmareg__v1__create_endpoint_response__descriptor};
constexpr NewEndpointMethod kResumeEndpoint{"/rdmareg.v1.Names/ResumeEndpoint",
                                            &rdmareg__v1__create_endpoint_response__descriptor};
constexpr EndpointMethod kConnectEndpoint{"/rdmareg.v1.Endpoints/ConnectEndpoint",
                                          &rdmareg__v1__endpoint__descriptor};
constexpr EndpointMethod kResetEndpoint{"/rdmareg.v1.Endpoints/ResetEndpoint",
                                        &rdmareg__v1__endpoint__descriptor};
constexpr EndpointMethod kQueryEndpoint{"/rdmareg.v1.Endpoints/QueryEndpoint",
                                        &rdmareg__v1__endpoint__descriptor};
constexpr Method<Rdmareg__V1__CloseEndpointResponse> kCloseEndpoint{
    "/rdmareg.v1.Endpoints/CloseEndpoint", &rdmareg__v1__close_endpoint_response__descriptor};

Rdmareg__V1__CloseQueueRequest AboutQueue(uint64_t id) {
  Rdmareg__V1__CloseQueueRequest request = RDMAREG__V1__CLOSE_QUEUE_REQUEST__INIT;
  request.id = id;
  return request;
}

Rdmareg__V1__EndpointRequest AboutEndpoint(uint64_t id) {
  Rdmareg__V1__EndpointRequest request = RDMAREG__V1__ENDPOINT_REQUEST__INIT;
  request.id = id;
  return request;
}

void UndoQueue(Connection& connection, const Rdmareg__V1__CreateQueueResponse& reply) {
  connection.DropDescriptor(reply.descriptor_id);
  connection.DropDescriptor(reply.descriptor_id + 1);
  connection.Post(kCloseQueue.path, EncodeRequest(AboutQueue(reply.id).base));
}

void UndoEndpoint(Connection& connection, const Rdmareg__V1__CreateEndpointResponse& reply) {
  connection.DropDescriptor(reply.descriptor_id);
  connection.DropDescriptor(reply.descriptor_id + 1);
  if (reply.endpoint == nullptr) return;
  connection.Post(kCloseEndpoint.path, EncodeRequest(AboutEndpoint(reply.endpoint->id).base));
}

Result<Rdmareg__V1__Address__Transport> TransportOf(uint32_t transport) {
  if (transport > RDMAREG_UC) {
    return Fail(Reason::kInvalid, "transport %u is neither RC nor UC", transport);
  }
  return static_cast<Rdmareg__V1__Address__Transport>(transport);
}

Result<EndpointState> StateOf(const Rdmareg__V1__Endpoint* reply) {
  const Rdmareg__V1__Address* const address = reply != nullptr ? reply->address : nullptr;
  if (address == nullptr || address->gid.len != sizeof rdmareg_address::gid ||
      reply->max_message == 0) {
    return Fail(Reason::kProtocol, "the daemon's reply describes no endpoint");
  }
  EndpointState state{.id = reply->id,
                      .state = NumberOf(reply->state),
                      .failure = {static_cast<Reason>(reply->failure_reason), reply->failure},
                      .device = reply->device,
                      .port = reply->port,
                      .gid_index = reply->gid_index,
                      .path_mtu = reply->path_mtu,
                      .max_gather = reply->max_gather,
                      .max_message = reply->max_message,
                      .atomics = reply->lacks_atomics == 0,
                      .address = {.size = sizeof(rdmareg_address),
                                  .qp_number = address->qp_number,
                                  .psn = address->psn,
                                  .mtu = address->mtu,
                                  .lid = address->lid,
                                  .transport = NumberOf(address->transport),
                                  .read_depth = address->read_depth,
                                  .epoch = address->epoch},
                      .peer_epoch = reply->peer != nullptr ? reply->peer->epoch : 0};
  std::memcpy(state.address.gid, address->gid.data, address->gid.len);
  return state;
}

Result<EndpointState> CallForState(Connection& connection, const EndpointMethod& method,
                                   const ProtobufCMessage& request) {
  RDMAREG_ASSIGN(const auto reply, Call(connection, method, request));
  return StateOf(reply.get());
}

Result<NewEndpoint> CallForEndpoint(Connection& connection, const NewEndpointMethod& method,
                                    const ProtobufCMessage& request,
                                    Clock::duration repeat_while_busy) {
  RDMAREG_ASSIGN(const auto reply, Call(connection, method, request,
                                        {.repeat_while_busy = repeat_while_busy}, UndoEndpoint));
  Result<EndpointState> state = StateOf(reply->endpoint);
  if (state.ok()) return NewEndpoint{std::move(*state), reply->descriptor_id};
  UndoEndpoint(connection, *reply);
  return state.status();
}

}  // namespace

Result<NewQueue> CreateQueue(Connection& connection, uint32_t entries) {
  Rdmareg__V1__CreateQueueRequest request = RDMAREG__V1__CREATE_QUEUE_REQUEST__INIT;
  request.entries = entries;
  RDMAREG_ASSIGN(const auto reply, Call(connection, kCreateQueue, request.base,
                                        {.repeat_while_busy = connection.timeout()}, UndoQueue));
  return NewQueue{reply->id, reply->descriptor_id};
}

Result<NewEndpoint> CreateEndpoint(Connection& connection, uint64_t queue,
                                   const rdmareg_endpoint_options& options) {
  if (options.given >= RDMAREG_GIVEN_RNR_RETRIES << 1) {
    return Fail(Reason::kVersion, "this library does not know all of the settings; upgrade it");
  }
  Rdmareg__V1__CreateEndpointRequest request = RDMAREG__V1__CREATE_ENDPOINT_REQUEST__INIT;
  RDMAREG_ASSIGN(request.transport, TransportOf(options.transport));
  const std::array texts = {Printable(Text(options.device)), Printable(Text(options.subnet)),
                            Printable(Text(options.label))};
  request.queue = queue;
  request.device = Text(texts[0]);
  request.subnet = Text(texts[1]);
  request.label = Text(texts[2]);
  request.port = options.port;
  request.mtu = options.mtu;
  request.hop_limit = options.hop_limit;
  request.ack_timeout_us = options.ack_timeout_us;
  request.rnr_delay_us = options.rnr_delay_us;
  request.send_entries = options.send_entries;
  request.receive_entries = options.receive_entries;

  std::list<Rdmareg__V1__Setting> settings;
  const auto given = [&](uint32_t bit, uint32_t value) -> Rdmareg__V1__Setting* {
    if ((options.given & bit) == 0) return nullptr;
    rdmareg__v1__setting__init(&settings.emplace_back());
    settings.back().value = value;
    return &settings.back();
  };
  request.gid_index = given(RDMAREG_GIVEN_GID_INDEX, options.gid_index);
  request.pkey = given(RDMAREG_GIVEN_PKEY, options.pkey);
  request.psn = given(RDMAREG_GIVEN_PSN, options.psn);
  request.traffic_class = given(RDMAREG_GIVEN_TRAFFIC_CLASS, options.traffic_class);
  request.service_level = given(RDMAREG_GIVEN_SERVICE_LEVEL, options.service_level);
  request.retries = given(RDMAREG_GIVEN_RETRIES, options.retries);
  request.rnr_retries = given(RDMAREG_GIVEN_RNR_RETRIES, options.rnr_retries);
  return CallForEndpoint(connection, kCreateEndpoint, request.base, connection.timeout());
}

Result<NewEndpoint> ResumeEndpoint(Connection& connection, uint64_t queue, const char* name,
                                   uint64_t id) {
  Rdmareg__V1__KeptEndpointRequest request = RDMAREG__V1__KEPT_ENDPOINT_REQUEST__INIT;
  request.name = Text(name);
  request.endpoint = id;
  request.queue = queue;
  // Here busy can also mean that another client has the endpoint, which may last for ever.
  return CallForEndpoint(connection, kResumeEndpoint, request.base, std::chrono::milliseconds(200));
}

Result<EndpointState> ConnectEndpoint(Connection& connection, uint64_t id,
                                      const rdmareg_address& peer) {
  Rdmareg__V1__Address address = RDMAREG__V1__ADDRESS__INIT;
  RDMAREG_ASSIGN(address.transport, TransportOf(peer.transport));
  address.gid = {sizeof peer.gid, const_cast<uint8_t*>(peer.gid)};
  address.lid = peer.lid;
  address.qp_number = peer.qp_number;
  address.psn = peer.psn;
  address.mtu = peer.mtu;
  address.read_depth = peer.read_depth;
  address.epoch = peer.epoch;
  Rdmareg__V1__ConnectEndpointRequest request = RDMAREG__V1__CONNECT_ENDPOINT_REQUEST__INIT;
  request.id = id;
  request.peer = &address;
  return CallForState(connection, kConnectEndpoint, request.base);
}

Result<EndpointState> ResetEndpoint(Connection& connection, uint64_t id) {
  return CallForState(connection, kResetEndpoint, AboutEndpoint(id).base);
}

Result<EndpointState> QueryEndpoint(Connection& connection, uint64_t id) {
  return CallForState(connection, kQueryEndpoint, AboutEndpoint(id).base);
}

Status CloseQueue(Connection& connection, uint64_t id) {
  return Call(connection, kCloseQueue, AboutQueue(id).base).status();
}

Status CloseEndpoint(Connection& connection, uint64_t id) {
  return Call(connection, kCloseEndpoint, AboutEndpoint(id).base).status();
}

}  // namespace rdmareg::client::wire
