// The C ABI: addresses and remote descriptors.
#include <arpa/inet.h>

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "base/printable.h"
#include "client/abi/handles.h"

namespace rdmareg::client {
namespace {

template <typename Value>
Result<Value> Parse(const void* bytes, size_t length) {
  if (length > 0) RDMAREG_TRY(NotNull(bytes, "bytes"));
  Value value;
  if (auto error = proto::Decode({static_cast<const char*>(bytes), length}, value)) {
    return Status(error->reason, std::move(error->message));
  }
  return value;
}

Status NewRemote(proto::RemoteMemory memory, std::span<const rdmareg_segment> segments,
                 rdmareg_remote** remote) {
  RDMAREG_TRY(NotNull(remote, "remote"));
  for (const rdmareg_segment& segment : segments) {
    memory.segments.push_back({segment.address, segment.length, segment.rkey});
  }
  if (!proto::SoundSegments(memory.segments)) {
    return Fail(Reason::kRange, "remote memory needs segments that are not empty and do not wrap");
  }
  *remote = new rdmareg_remote(std::move(memory));
  return {};
}

}  // namespace

Status CopyOut(const std::string& form, void* bytes, size_t capacity, size_t* length) {
  RDMAREG_TRY(NotNull(length, "length"));
  *length = form.size();
  if (bytes == nullptr) return {};
  if (capacity < form.size()) {
    return Fail(Reason::kRange, "it takes %zu bytes and there is room for %zu", form.size(),
                capacity);
  }
  std::ranges::copy(form, static_cast<char*>(bytes));
  return {};
}

extern "C" {

rdmareg_reason rdmareg_address_set_ip(rdmareg_address* address, const char* ip) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(address, "address"));
    RDMAREG_TRY(NotNull(ip, "ip"));
    const std::string text = ip;
    const std::string six = text.find(':') == std::string::npos ? "::ffff:" + text : text;
    if (inet_pton(AF_INET6, six.c_str(), address->gid) == 1) return {};
    return Fail(Reason::kInvalid, "\"%s\" is not an IPv4 or IPv6 address", Printable(text).c_str());
  });
}

rdmareg_reason rdmareg_address_serialize(const rdmareg_address* address, void* bytes,
                                         size_t capacity, size_t* length) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(address, "address"));
    RDMAREG_ASSIGN(const rdmareg_address ours, ReadSized(address));
    if (ours.transport > RDMAREG_UC || ours.lid > UINT16_MAX) {
      return Fail(Reason::kInvalid, "the address has a transport or LID that does not exist");
    }
    proto::PeerAddress peer = {
        .transport = static_cast<uint8_t>(ours.transport),
        .read_depth = static_cast<uint8_t>(std::min<uint32_t>(ours.read_depth, UINT8_MAX)),
        .lid = static_cast<uint16_t>(ours.lid),
        .qp_number = ours.qp_number,
        .psn = ours.psn,
        .mtu = ours.mtu,
        .epoch = ours.epoch};
    std::ranges::copy(ours.gid, peer.gid.begin());
    return CopyOut(proto::Encode(peer), bytes, capacity, length);
  });
}

rdmareg_reason rdmareg_address_parse(const void* bytes, size_t length, rdmareg_address* address) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const auto peer, Parse<proto::PeerAddress>(bytes, length));
    rdmareg_address ours = {.size = sizeof ours,
                            .qp_number = peer.qp_number,
                            .psn = peer.psn,
                            .mtu = peer.mtu,
                            .lid = peer.lid,
                            .transport = peer.transport,
                            .read_depth = peer.read_depth,
                            .epoch = peer.epoch};
    std::ranges::copy(peer.gid, ours.gid);
    return WriteSized(ours, address);
  });
}

rdmareg_reason rdmareg_remote_from_lease(const rdmareg_lease* lease, const char* device,
                                         rdmareg_remote** remote) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Lease* const self, Unwrap(lease));
    // The epoch comes first: should a reconnect intervene, the descriptor is refused as stale.
    const std::shared_ptr<const Keys> keys = self->keys();
    RDMAREG_ASSIGN(const auto segments, self->Segments(device));
    return NewRemote({.access = keys->access & ~kLocalWrite,
                      .path = static_cast<uint32_t>(self->path()),
                      .epoch = keys->epoch},
                     segments, remote);
  });
}

rdmareg_reason rdmareg_remote_from_segments(const rdmareg_segment* segments, size_t count,
                                            uint32_t access, rdmareg_remote** remote) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(segments, "segments"));
    return NewRemote({.access = access & kAllAccess & ~kLocalWrite}, {segments, count}, remote);
  });
}

rdmareg_reason rdmareg_remote_serialize(const rdmareg_remote* remote, void* bytes, size_t capacity,
                                        size_t* length) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(remote, "remote"));
    RDMAREG_TRY(remote->CheckHasKeys());
    return CopyOut(proto::Encode(remote->memory), bytes, capacity, length);
  });
}

rdmareg_reason rdmareg_remote_parse(const void* bytes, size_t length, rdmareg_remote** remote) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(auto memory, Parse<proto::RemoteMemory>(bytes, length));
    return NewRemote(std::move(memory), {}, remote);
  });
}

rdmareg_reason rdmareg_remote_get_info(const rdmareg_remote* remote, rdmareg_remote_info* info) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(remote, "remote"));
    return WriteSized(
        rdmareg_remote_info{.size = sizeof(rdmareg_remote_info),
                            .length = remote->ends.back(),
                            .epoch = remote->memory.epoch,
                            .path = remote->memory.path,
                            .access = remote->memory.access,
                            .segments = remote->segments.data(),
                            .segment_count = remote->offered ? 0 : remote->segments.size()},
        info);
  });
}

void rdmareg_remote_free(rdmareg_remote* remote) { delete remote; }

}  // extern "C"
}  // namespace rdmareg::client
