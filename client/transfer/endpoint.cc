// An endpoint's calls to the daemon.
#include "client/transfer/endpoint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <utility>

#include "base/printable.h"
#include "client/abi/guard.h"
#include "proto/operation.h"

namespace rdmareg::client {
namespace {

constexpr const char* kUnconfirmed =
    "the daemon did not confirm the endpoint's end, so the NIC may still use the operation's "
    "memory";

Rdmareg__V1__EndpointRequest About(uint64_t id) {
  Rdmareg__V1__EndpointRequest request = RDMAREG__V1__ENDPOINT_REQUEST__INIT;
  request.id = id;
  return request;
}

Status BadReply() { return Fail(Reason::kProtocol, "the daemon's reply describes no endpoint"); }

Result<Rdmareg__V1__Address__Transport> TransportOf(uint32_t transport) {
  if (transport > RDMAREG_UC) {
    return Fail(Reason::kInvalid, "transport %u is neither RC nor UC", transport);
  }
  return static_cast<Rdmareg__V1__Address__Transport>(transport);
}

// The device to ask for. With both a name and a lease, CheckNear sees whether they agree.
Result<const char*> DeviceFor(const rdmareg_endpoint_options& options) {
  if (options.device != nullptr || options.near == nullptr) return options.device;
  RDMAREG_ASSIGN(const Lease* const lease, Unwrap(options.near));
  RDMAREG_TRY(lease->Check());
  return lease->keys()->placements.front().device;
}

Status CheckNear(const rdmareg_lease* near, const char* device) {
  if (near == nullptr) return {};
  RDMAREG_ASSIGN(const Lease* const lease, Unwrap(near));
  return PlacementOn(*lease->keys(), device).status();
}

}  // namespace

Result<std::shared_ptr<Endpoint>> Endpoint::Create(Client& client,
                                                   const rdmareg_endpoint_options& options,
                                                   std::shared_ptr<Queue> queue) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  if (options.given >= RDMAREG_GIVEN_RNR_RETRIES << 1) {
    return Fail(Reason::kVersion, "this library does not know all of the settings; upgrade it");
  }
  Rdmareg__V1__CreateEndpointRequest request = RDMAREG__V1__CREATE_ENDPOINT_REQUEST__INIT;
  RDMAREG_ASSIGN(request.transport, TransportOf(options.transport));
  RDMAREG_ASSIGN(const char* const device, DeviceFor(options));
  const std::array texts = {Printable(Text(device)), Printable(Text(options.subnet)),
                            Printable(Text(options.label))};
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

  if (queue == nullptr) {
    RDMAREG_ASSIGN(queue, Queue::Create(client, 0));
  } else if (queue->connection() != connection) {
    return Fail(Reason::kMismatch,
                "the queue is another client's, or from before a reconnect; make a new one");
  }
  request.queue = queue->id();
  RDMAREG_ASSIGN(const auto reply,
                 queue->connection()->Call(kCreateEndpoint, request.base, {.late = Disown}));
  RDMAREG_ASSIGN(auto endpoint, Adopt(client, std::move(queue), *reply));
  RDMAREG_TRY(CheckNear(options.near, endpoint->traits().device));
  return endpoint;
}

Result<std::shared_ptr<Endpoint>> Endpoint::Adopt(
    Client& client, std::shared_ptr<Queue> queue,
    const Rdmareg__V1__CreateEndpointResponse& reply) {
  Result<SharedRing> shared = SharedRing::Take(*queue->connection(), reply.descriptor_id);
  const Rdmareg__V1__Endpoint* const state = reply.endpoint;
  if (state == nullptr || state->address == nullptr || state->max_message == 0) return BadReply();
  const EndpointTraits traits = {
      .id = state->id,
      .connection = queue->connection()->serial(),
      .device = InternDevice(state->device),
      .reliable = state->address->transport == RDMAREG__V1__ADDRESS__TRANSPORT__TRANSPORT_RC,
      .atomics = state->lacks_atomics == 0,
      .max_gather = state->max_gather,
      .max_message = state->max_message};
  // From here on, its destructor closes it in the daemon.
  auto endpoint = std::make_shared<Endpoint>(client.shared_from_this(), queue, traits);
  RDMAREG_TRY(shared.status());
  RDMAREG_ASSIGN(endpoint->rings_, Rings::Open(traits.id, std::move(*shared)));
  RDMAREG_TRY(endpoint->Note(state));
  const Queue::Lock lock(*queue);
  RDMAREG_TRY(queue->Join(endpoint->rings_));
  return endpoint;
}

void Endpoint::Disown(Connection& connection, const Rdmareg__V1__CreateEndpointResponse& reply) {
  connection.DropDescriptor(reply.descriptor_id);
  connection.DropDescriptor(reply.descriptor_id + 1);
  if (reply.endpoint != nullptr)
    connection.Post(kCloseEndpoint.path, About(reply.endpoint->id).base);
}

Endpoint::Endpoint(std::shared_ptr<Client> client, std::shared_ptr<Queue> queue,
                   EndpointTraits traits)
    : client_(std::move(client)), queue_(std::move(queue)), traits_(traits) {}

Endpoint::~Endpoint() { Abandon(); }

Result<rdmareg_address> Endpoint::Address() {
  RDMAREG_TRY(queue_->connection()->Check());
  const Queue::Lock lock(*queue_);
  RDMAREG_TRY(rings_.ended);
  return address_;
}

Status Endpoint::Connect(const rdmareg_address& peer) {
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
  request.id = traits_.id;
  request.peer = &address;

  const std::lock_guard lock(mu_);
  RDMAREG_TRY(Address().status());
  RDMAREG_ASSIGN(const auto reply, queue_->connection()->Call(kConnectEndpoint, request.base));
  return Note(reply.get());
}

Status Endpoint::Reset() { return Ask(kResetEndpoint).status(); }

Result<rdmareg_endpoint_info> Endpoint::Query(std::string& failure) {
  RDMAREG_ASSIGN(const auto reply, Ask(kQueryEndpoint));
  failure = reply->failure;
  return rdmareg_endpoint_info{.size = sizeof(rdmareg_endpoint_info),
                               .id = traits_.id,
                               .device = traits_.device,
                               .failure = failure.c_str(),
                               .failure_reason = static_cast<rdmareg_reason>(reply->failure_reason),
                               .state = static_cast<uint32_t>(reply->state),
                               .port = reply->port,
                               .gid_index = reply->gid_index,
                               .path_mtu = reply->path_mtu,
                               .max_gather = traits_.max_gather,
                               .max_message = traits_.max_message,
                               .send_entries = rings_.send.entries(),
                               .receive_entries = rings_.receive.entries()};
}

Status Endpoint::ShutDown() { return Close(/*regardless=*/false); }

void Endpoint::Abandon() { static_cast<void>(Close(/*regardless=*/true)); }

Status Endpoint::Close(bool regardless) {
  const std::lock_guard control(mu_);
  if (shut_down_) return {};
  Connection& connection = *queue_->connection();
  const Status status = connection.Call(kCloseEndpoint, About(traits_.id).base).status();
  // Not found means that an earlier call, which timed out, has arrived since.
  const bool closed = status.ok() || status.reason() == Reason::kNotFound || !connection.alive();
  if (!closed && !regardless) return status;
  shut_down_ = true;
  {
    const Queue::Lock lock(*queue_);
    queue_->Collect(&rings_);
    rings_.ended = Fail(Reason::kStale, "this endpoint has been closed");
    const proto::FaultInfo flushed = proto::Describe(proto::Fault::kFlushed);
    queue_->End(rings_, closed ? flushed.reason : Reason::kTimeout,
                closed ? flushed.message : kUnconfirmed);
  }
  notices_ = nullptr;
  return {};
}

Result<Endpoint::EndpointReply> Endpoint::Ask(const Method<Rdmareg__V1__Endpoint>& method) {
  const std::lock_guard lock(mu_);
  RDMAREG_TRY(Address().status());
  RDMAREG_ASSIGN(auto reply, queue_->connection()->Call(method, About(traits_.id).base));
  RDMAREG_TRY(Note(reply.get()));
  return reply;
}

Status Endpoint::Note(const Rdmareg__V1__Endpoint* state) {
  const Rdmareg__V1__Address* const address = state->address;
  if (address == nullptr || address->gid.len != sizeof address_.gid) return BadReply();
  // One that has failed takes operations too, and flushes them.
  connected_ = state->state != RDMAREG__V1__ENDPOINT__STATE__STATE_UNCONNECTED;
  peer_epoch_ = state->peer != nullptr ? state->peer->epoch : 0;
  const Queue::Lock lock(*queue_);
  address_ = {.size = sizeof address_,
              .qp_number = address->qp_number,
              .psn = address->psn,
              .mtu = address->mtu,
              .lid = address->lid,
              .transport = static_cast<uint32_t>(address->transport),
              .read_depth = address->read_depth,
              .epoch = address->epoch};
  std::memcpy(address_.gid, address->gid.data, sizeof address_.gid);
  return {};
}

}  // namespace rdmareg::client
