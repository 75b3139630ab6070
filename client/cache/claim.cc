#include "client/cache/claim.h"

#include <algorithm>
#include <string_view>

#include "client/wire/registry.h"

namespace rdmareg::client {
namespace {

Rdmareg__V1__Range__Sharing SharingOf(const Request& request) {
  if (request.has(RDMAREG_EXCLUSIVE)) return RDMAREG__V1__RANGE__SHARING__SHARING_EXCLUSIVE;
  return request.exact() ? RDMAREG__V1__RANGE__SHARING__SHARING_EXACT
                         : RDMAREG__V1__RANGE__SHARING__SHARING_ANY;
}

void ReleaseUnwanted(Connection& connection, const Rdmareg__V1__RegisterResponse& reply) {
  std::vector<uint64_t> ids;
  for (const auto* result : std::span(reply.results, reply.n_results)) {
    if (result->lease != nullptr) ids.push_back(result->lease->id);
  }
  connection.PostRelease(ids);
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
  // Takes as many of `claims` as fit, from the first on.
  RegisterCall(Connection& connection, std::span<Claim> claims) : connection_(connection) {
    claims = claims.first(std::min(claims.size(), proto::kMaxBatch));
    first_id_ = connection.ReserveIds(claims.size());
    ranges_.reserve(claims.size());
    for (const Claim& claim : claims) {
      const size_t index = std::find(fds_.begin(), fds_.end(), claim.fd) - fds_.begin();
      if (index == connection.max_descriptors()) break;
      if (index == fds_.size()) fds_.push_back(claim.fd);
      Add(claim, first_id_ + index);
    }
    claims_ = claims.first(ranges_.size());
  }

  size_t size() const { return claims_.size(); }

  // Fails only if the call as a whole does.
  Status Run() {
    std::vector<Rdmareg__V1__Range*> pointers(ranges_.size());
    std::transform(ranges_.begin(), ranges_.end(), pointers.begin(), [](auto& at) { return &at; });
    Rdmareg__V1__RegisterRequest request = RDMAREG__V1__REGISTER_REQUEST__INIT;
    request.n_ranges = pointers.size();
    request.ranges = pointers.data();
    RDMAREG_ASSIGN(
        const auto reply,
        connection_.Call(kRegister, request.base,
                         {.descriptors = fds_, .first_id = first_id_, .late = ReleaseUnwanted}));
    if (reply->n_results != size()) return Garbled(connection_, "Register");
    for (size_t i = 0; i < size(); ++i) {
      Claim& claim = claims_[i];
      if (Status refusal = StatusOf(reply->results[i]->error); !refusal.ok()) {
        claim.keys = std::move(refusal);
        continue;
      }
      claim.keys = Keys::Parse(reply->results[i]->lease);
      if (!claim.keys.ok() || claim.keys->length != claim.length) {
        return Garbled(connection_, "Register");
      }
    }
    return {};
  }

 private:
  void Add(const Claim& claim, uint64_t descriptor_id) {
    const Request& request = *claim.request;
    Rdmareg__V1__Range range = RDMAREG__V1__RANGE__INIT;
    range.descriptor_id = descriptor_id;
    range.offset = claim.offset;
    range.length = claim.length;
    range.access = request.access;
    range.sharing = SharingOf(request);
    range.relaxed_ordering = request.has(RDMAREG_RELAXED_ORDERING);
    range.local_write_if_possible =
        request.has(RDMAREG_LOCAL_WRITE_IF_POSSIBLE) && !claim.read_only;
    range.near = Text(claim.near);
    range.label = Text(request.label);
    if (!request.devices.empty()) {
      std::vector<char*>& names = device_names_.emplace_back();
      for (const std::string& device : request.devices) names.push_back(Text(device));
      range.n_devices = names.size();
      range.devices = names.data();
    }
    ranges_.push_back(range);
  }

  Connection& connection_;
  std::span<Claim> claims_;
  uint64_t first_id_ = 0;
  std::vector<int> fds_;
  std::vector<Rdmareg__V1__Range> ranges_;
  std::vector<std::vector<char*>> device_names_;
};

Status SurrenderBatch(Connection& connection, std::span<const uint64_t> ids, bool defer,
                      std::vector<Status>& results) {
  RDMAREG_ASSIGN(const auto reply, connection.Call(kRelease, ReleaseRequestFor(ids, defer).base));
  if (reply->n_results != ids.size()) return Garbled(connection, "Release");
  for (const Rdmareg__V1__Error* error : std::span(reply->results, reply->n_results)) {
    Status result = StatusOf(error);
    const bool gone = result.reason() == Reason::kNotFound || result.reason() == Reason::kRevoked;
    results.push_back(gone ? Status() : std::move(result));
  }
  return {};
}

}  // namespace

void Submit(Connection& connection, std::span<Claim> claims) {
  while (!claims.empty()) {
    RegisterCall call(connection, claims);
    if (const Status failure = call.Run(); !failure.ok()) {
      // The rest would fare no better, and might cost a timeout each.
      for (Claim& claim : claims) claim.keys = failure;
      return;
    }
    claims = claims.subspan(call.size());
  }
}

std::vector<Status> Surrender(Connection& connection, std::span<const uint64_t> ids, bool defer) {
  std::vector<Status> results;
  while (results.size() < ids.size()) {
    const auto rest = ids.subspan(results.size());
    const auto batch = rest.first(std::min(rest.size(), proto::kMaxBatch));
    Status failure = SurrenderBatch(connection, batch, defer, results);
    if (failure.ok()) continue;
    // Ids are never reused on a connection, so it does no harm if the first call arrives as well.
    connection.PostRelease(rest);
    // Busy would tell the caller that it still has the lease.
    if (failure.reason() == Reason::kBusy) failure = {Reason::kTimeout, failure.message()};
    results.resize(ids.size(), connection.alive() ? failure : Status());
  }
  return results;
}

std::shared_ptr<const Keys> Stamp(Keys keys, const Connection& connection) {
  keys.epoch = connection.epoch();
  keys.connection = connection.serial();
  return std::make_shared<const Keys>(std::move(keys));
}

Result<uint64_t> BytesLeft(Connection& connection) {
  const Rdmareg__V1__DescribeRequest request = RDMAREG__V1__DESCRIBE_REQUEST__INIT;
  RDMAREG_ASSIGN(const auto reply, connection.Call(kDescribe, request.base));
  uint64_t left = UINT64_MAX;
  for (const Rdmareg__V1__Usage* usage : std::span(reply->usage, reply->n_usage)) {
    if (const std::string_view name = usage->resource; name == "bytes" || name == "host_bytes") {
      left = std::min(left, usage->limit - std::min(usage->used, usage->limit));
    }
  }
  return left;
}

}  // namespace rdmareg::client
