#include "client/wire/registry.h"

#include <algorithm>
#include <cinttypes>
#include <deque>
#include <string_view>

#include "base/printable.h"
#include "client/wire/message.h"
#include "proto/registry.pb-c.h"

namespace rdmareg::client {
namespace {

constexpr Method<Rdmareg__V1__DescribeResponse> kDescribe{
    "/rdmareg.v1.Registry/Describe", &rdmareg__v1__describe_response__descriptor};
constexpr Method<Rdmareg__V1__RegisterResponse> kRegister{
    "/rdmareg.v1.Registry/Register", &rdmareg__v1__register_response__descriptor};
constexpr Method<Rdmareg__V1__ReleaseResponse> kRelease{"/rdmareg.v1.Registry/Release",
                                                        &rdmareg__v1__release_response__descriptor};
constexpr Method<Rdmareg__V1__TakeEventsResponse> kTakeEvents{
    "/rdmareg.v1.Registry/TakeEvents", &rdmareg__v1__take_events_response__descriptor};
constexpr Method<Rdmareg__V1__OpenDirectResponse> kOpenDirect{
    "/rdmareg.v1.Registry/OpenDirect", &rdmareg__v1__open_direct_response__descriptor};

Rdmareg__V1__ReleaseRequest ReleaseRequestFor(std::span<const uint64_t> leases, bool defer) {
  Rdmareg__V1__ReleaseRequest request = RDMAREG__V1__RELEASE_REQUEST__INIT;
  request.n_leases = leases.size();
  request.leases = const_cast<uint64_t*>(leases.data());
  request.defer = defer;
  return request;
}

Rdmareg__V1__Range__Sharing SharingOf(const RegisterOptions& options) {
  if (options.has(RDMAREG_EXCLUSIVE)) return RDMAREG__V1__RANGE__SHARING__SHARING_EXCLUSIVE;
  return options.exact() ? RDMAREG__V1__RANGE__SHARING__SHARING_EXACT
                         : RDMAREG__V1__RANGE__SHARING__SHARING_ANY;
}

void ReleaseUnwanted(Connection& connection, const Rdmareg__V1__RegisterResponse& reply) {
  std::vector<uint64_t> ids;
  for (const auto* result : std::span(reply.results, reply.n_results)) {
    if (result->lease != nullptr) ids.push_back(result->lease->id);
  }
  PostRelease(connection, ids);
}

Status Garbled(Connection& connection, const char* call) {
  Status failure =
      Fail(Reason::kProtocol, "the daemon's reply to %s does not fit the request", call);
  connection.Close(failure);
  return failure;
}

// One Register call, whose descriptors fit in one packet, so that all or none of them are sent.
class RegisterCall {
 public:
  // Takes as many of `items` as fit, from the first on.
  RegisterCall(Connection& connection, std::span<RegisterItem> items) : connection_(connection) {
    items = items.first(std::min(items.size(), proto::kMaxBatch));
    first_id_ = connection.ReserveIds(items.size());
    ranges_.reserve(items.size());
    for (const RegisterItem& item : items) {
      const size_t index = std::find(fds_.begin(), fds_.end(), item.fd) - fds_.begin();
      if (index == connection.max_descriptors()) break;
      if (index == fds_.size()) fds_.push_back(item.fd);
      Add(item, first_id_ + index);
    }
    items_ = items.first(ranges_.size());
  }

  size_t size() const { return items_.size(); }

  // Fails only if the call as a whole does. Afterwards, size() counts the items that were done.
  Status Run() {
    std::vector<Rdmareg__V1__Range*> pointers(ranges_.size());
    std::transform(ranges_.begin(), ranges_.end(), pointers.begin(), [](auto& at) { return &at; });
    Rdmareg__V1__RegisterRequest request = RDMAREG__V1__REGISTER_REQUEST__INIT;
    request.n_ranges = pointers.size();
    request.ranges = pointers.data();
    // A slow driver then costs more calls, and the timeout applies to each.
    request.answer_after_ms =
        std::max<uint32_t>(connection_.timeout() / std::chrono::milliseconds(4), 1);
    RDMAREG_ASSIGN(const auto reply,
                   Call(connection_, kRegister, request.base,
                        {.descriptors = fds_, .first_id = first_id_}, ReleaseUnwanted));
    if (reply->n_results == 0 || reply->n_results > size()) return Garbled(connection_, "Register");
    items_ = items_.first(reply->n_results);
    for (size_t i = 0; i < size(); ++i) {
      RegisterItem& item = items_[i];
      if (Status refusal = StatusOf(reply->results[i]->error); !refusal.ok()) {
        item.keys = std::move(refusal);
        continue;
      }
      item.keys = ParseKeys(reply->results[i]->lease, connection_);
      if (!item.keys.ok() || item.keys->length != item.length) {
        return Garbled(connection_, "Register");
      }
    }
    return {};
  }

 private:
  void Add(const RegisterItem& item, uint64_t descriptor_id) {
    const RegisterOptions& options = *item.options;
    Rdmareg__V1__Range range = RDMAREG__V1__RANGE__INIT;
    range.descriptor_id = descriptor_id;
    range.offset = item.offset;
    range.length = item.length;
    range.access = options.access;
    range.sharing = SharingOf(options);
    range.relaxed_ordering = options.has(RDMAREG_RELAXED_ORDERING) && !item.strict;
    range.local_write_if_possible = options.has(RDMAREG_LOCAL_WRITE_IF_POSSIBLE) && !item.read_only;
    range.near = Text(item.near);
    range.staged = item.staged ? 1 : 0;
    range.label = Text(options.label);
    if (!options.devices.empty()) {
      std::vector<char*>& names = device_names_.emplace_back(Texts(options.devices));
      range.n_devices = names.size();
      range.devices = names.data();
    }
    ranges_.push_back(range);
  }

  Connection& connection_;
  std::span<RegisterItem> items_;
  uint64_t first_id_ = 0;
  std::vector<int> fds_;
  std::vector<Rdmareg__V1__Range> ranges_;
  std::vector<std::vector<char*>> device_names_;
};

Status ReleaseBatch(Connection& connection, std::span<const uint64_t> ids, bool defer,
                    std::vector<Status>& results) {
  RDMAREG_ASSIGN(const auto reply, Call(connection, kRelease, ReleaseRequestFor(ids, defer).base,
                                        {.releases = true}));
  if (reply->n_results != ids.size()) return Garbled(connection, "Release");
  for (const Rdmareg__V1__Error* error : std::span(reply->results, reply->n_results)) {
    Status result = StatusOf(error);
    const bool gone = result.reason() == Reason::kNotFound || result.reason() == Reason::kRevoked;
    results.push_back(gone ? Status() : std::move(result));
  }
  return {};
}

// An array of pointers to C structs, and the structs.
template <typename Struct>
class List {
 public:
  void Add(Struct item) { pointers_.push_back(&items_.emplace_back(item)); }
  const Struct* const* data() const { return pointers_.data(); }

 private:
  std::deque<Struct> items_;
  std::vector<const Struct*> pointers_;
};

// Its strings are those of the reply.
class DescribeReply : public Description {
 public:
  DescribeReply(Reply<Rdmareg__V1__DescribeResponse> reply, uint64_t daemon_epoch)
      : reply_(std::move(reply)) {
    for (const auto* device : std::span(reply_->devices, reply_->n_devices)) AddDevice(*device);
    for (const auto* device : std::span(reply_->skipped, reply_->n_skipped)) {
      skipped_.Add({device->name, device->why});
    }
    for (const auto* use : std::span(reply_->usage, reply_->n_usage)) {
      usage_.Add({use->resource, use->used, use->limit});
    }
    static_cast<rdmareg_description&>(*this) = {.release = reply_->release,
                                                .tenant = reply_->tenant,
                                                .epoch = daemon_epoch,
                                                .devices = devices_.data(),
                                                .device_count = reply_->n_devices,
                                                .skipped = skipped_.data(),
                                                .skipped_count = reply_->n_skipped,
                                                .usage = usage_.data(),
                                                .usage_count = reply_->n_usage,
                                                .direct_allowed = reply_->direct_allowed != 0};
  }

 private:
  void AddDevice(const Rdmareg__V1__Device& device) {
    List<rdmareg_port>& ports = ports_.emplace_back();
    for (const auto* port : std::span(device.ports, device.n_ports)) {
      ports.Add({.number = port->number,
                 .active = port->active != 0,
                 .mtu = port->mtu,
                 .link_layer = port->link_layer,
                 .interface = port->interface,
                 .addresses = port->addresses,
                 .address_count = port->n_addresses,
                 .speed_mbps = port->speed_mbps});
    }
    devices_.Add({.name = device.name,
                  .provider = device.provider,
                  .health = device.health,
                  .pci_address = device.pci_address,
                  .max_region_bytes = device.max_region_bytes,
                  .numa_node = device.numa_node,
                  .draining = device.draining != 0,
                  .dmabuf = device.dmabuf != 0,
                  .direct = device.direct != 0,
                  .ports = ports.data(),
                  .port_count = device.n_ports,
                  .guid = device.guid,
                  .gpudirect = device.gpudirect != 0});
  }

  Reply<Rdmareg__V1__DescribeResponse> reply_;
  std::deque<List<rdmareg_port>> ports_;
  List<rdmareg_device> devices_;
  List<rdmareg_skipped_device> skipped_;
  List<rdmareg_usage> usage_;
};

std::vector<Event> EventsOf(const Rdmareg__V1__TakeEventsResponse& reply) {
  std::vector<Event> events;
  for (const Rdmareg__V1__Event* event : std::span(reply.events, reply.n_events)) {
    events.push_back({.kind = NumberOf(event->kind),
                      .port = event->port,
                      .id = event->id,
                      .device = Printable(event->device),
                      .message = Printable(event->message)});
  }
  return events;
}

}  // namespace

void RegisterItems(Connection& connection, std::span<RegisterItem> items) {
  while (!items.empty()) {
    RegisterCall call(connection, items);
    if (const Status failure = call.Run(); !failure.ok()) {
      // The rest would fare no better, and might cost a timeout each.
      for (RegisterItem& item : items) item.keys = failure;
      return;
    }
    items = items.subspan(call.size());
  }
}

std::vector<Status> ReleaseLeases(Connection& connection, std::span<const uint64_t> ids,
                                  bool defer) {
  std::vector<Status> results;
  while (results.size() < ids.size()) {
    const auto rest = ids.subspan(results.size());
    const auto batch = rest.first(std::min(rest.size(), proto::kMaxBatch));
    Status failure = ReleaseBatch(connection, batch, defer, results);
    if (failure.ok()) continue;
    // Ids are never reused on a connection, so it does no harm if the first call arrives as well.
    PostRelease(connection, rest);
    if (!GaveUp(failure)) {
      // The call was refused as a whole. A Release frame never is.
      if (connection.has_release_frames())
        failure = connection.AwaitReleases(connection.NewDeadline());
      // Busy would tell the caller that it still has the lease.
      if (failure.reason() == Reason::kBusy) failure = {Reason::kTimeout, failure.message()};
    }
    results.resize(ids.size(), connection.alive() ? failure : Status());
  }
  return results;
}

void PostRelease(Connection& connection, std::span<const uint64_t> ids) {
  if (connection.has_release_frames()) {
    connection.SendRelease(ids);
    return;
  }
  for (size_t i = 0; i < ids.size(); i += proto::kMaxBatch) {
    const auto batch = ids.subspan(i, std::min(ids.size() - i, proto::kMaxBatch));
    connection.Post(kRelease.path, EncodeRequest(ReleaseRequestFor(batch, true).base));
  }
}

Result<std::unique_ptr<Description>> Describe(Connection& connection, const char* near) {
  const std::string address = Printable(Text(near));
  Rdmareg__V1__DescribeRequest request = RDMAREG__V1__DESCRIBE_REQUEST__INIT;
  request.near = Text(address);
  RDMAREG_ASSIGN(auto reply, Call(connection, kDescribe, request.base));
  return std::make_unique<DescribeReply>(std::move(reply), connection.epoch());
}

Result<uint64_t> BytesLeft(Connection& connection) {
  RDMAREG_ASSIGN(const auto description, Describe(connection, nullptr));
  uint64_t left = UINT64_MAX;
  for (const rdmareg_usage* usage : std::span(description->usage, description->usage_count)) {
    if (const std::string_view name = usage->resource; name == "bytes" || name == "host_bytes") {
      left = std::min(left, usage->limit - std::min(usage->used, usage->limit));
    }
  }
  return left;
}

Status CheckQuota(Connection& connection, uint64_t length) {
  if (length <= kBytesWithoutAsking) return {};
  RDMAREG_ASSIGN(const uint64_t left, BytesLeft(connection));
  if (length <= left) return {};
  return Fail(Reason::kQuota,
              "asked for %" PRIu64 " bytes with %" PRIu64
              " left of the tenant's `bytes` and `host_bytes` limits; release memory, or ask "
              "the operator to raise them",
              length, left);
}

Result<EventBatch> TakeEvents(Connection& connection,
                              std::function<void(std::vector<Event>)> late) {
  const Rdmareg__V1__TakeEventsRequest request = RDMAREG__V1__TAKE_EVENTS_REQUEST__INIT;
  const auto save = [late = std::move(late)](Connection&, const auto& reply) {
    late(EventsOf(reply));
  };
  RDMAREG_ASSIGN(const auto reply,
                 Call(connection, kTakeEvents, request.base, {.ordered = true}, save));
  return EventBatch{EventsOf(*reply), reply->more != 0, reply->generation};
}

Result<DirectHandles> OpenDirect(Connection& connection, const std::string& device) {
  Rdmareg__V1__OpenDirectRequest request = RDMAREG__V1__OPEN_DIRECT_REQUEST__INIT;
  request.device = Text(device);
  const auto undo = [](Connection& late, const auto& reply) {
    late.DropDescriptor(reply.descriptor_id);
  };
  RDMAREG_ASSIGN(const auto reply, Call(connection, kOpenDirect, request.base,
                                        {.repeat_while_busy = connection.timeout()}, undo));
  RDMAREG_ASSIGN(PrivateFd context, connection.TakeDescriptor(reply->descriptor_id));
  return DirectHandles{InternDevice(reply->device), std::move(context), reply->pd_handle};
}

}  // namespace rdmareg::client
