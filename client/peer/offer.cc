#include "client/peer/offer.h"

#include <utility>

#include "client/memory/staging_buffer.h"

namespace rdmareg::client::peer {
namespace {

std::string RemoteOf(const Lease& own, const char* device) {
  const std::shared_ptr<const Keys> keys = own.keys();
  proto::RemoteMemory memory{.access = keys->access & ~kLocalWrite,
                             .path = static_cast<uint32_t>(own.path()),
                             .epoch = keys->epoch};
  const Result<const Placement*> placement = PlacementOn(*keys, device);
  if (!placement.ok()) return {};
  for (const rdmareg_segment& segment : (*placement)->segments) {
    memory.segments.push_back({segment.address, segment.length, segment.rkey});
  }
  return proto::Encode(memory);
}

}  // namespace

Result<Offer::Part> Offer::Part::Of(Lease& lease, std::string key, Access access) {
  std::shared_ptr<const Keys> keys;
  if (Status live = lease.Check(&keys); !live.ok() && lease.lost_device() == nullptr) return live;
  if ((access & ~(kRemoteRead | kRemoteWrite)) != 0) {
    return Fail(Reason::kInvalid, "peers can only read and write; ask for no other access");
  }
  if (access == 0) access = keys->access & (kRemoteRead | kRemoteWrite);
  if (access == 0) {
    return Fail(Reason::kInvalid,
                "the lease has no remote access; say what peers may do, as with access=\"rw\"");
  }
  if ((access & kRemoteWrite) != 0 && (keys->access & kLocalWrite) == 0) {
    return Fail(Reason::kDenied, "the lease is read-only; offer it for reading alone");
  }
  Regions regions(
      lease.buffer_offset(), lease.length(),
      {.access = access, .flags = RDMAREG_EXCLUSIVE | RDMAREG_RELAXED_ORDERING, .label = "offer"});
  return Part{std::move(key), &lease, access, Memory(std::move(regions))};
}

Result<Lease*> Offer::Part::On(const char* device) const {
  if (!memory.regions.exclusive() && HasKeysOn(*lease, device)) return lease;
  return memory.regions.On(device);
}

void Offer::Pin() const {
  for (const Part& part : parts) {
    part.lease->Pin();
    if (StagingBuffer* const staging = StagingBuffer::Of(*part.lease->buffer()))
      staging->CountOffers(1);
  }
}

void Offer::Unpin(Service& service) const {
  for (const Part& part : parts) {
    if (StagingBuffer* const staging = StagingBuffer::Of(*part.lease->buffer()))
      staging->CountOffers(-1);
    service.Unpin(*part.lease);
  }
}

void Offer::AddRegionsTo(std::vector<Regions::Of>& all) {
  for (Part& part : parts) all.push_back({&part.memory.regions, part.lease});
}

bool Offer::Incomplete(const Service& service) const {
  for (const Part& part : parts) {
    for (const char* device : service.devices()) {
      const Result<Lease*> own = part.On(device);
      if (!own.ok() || *own == nullptr) return true;
    }
  }
  return false;
}

OfferState Offer::Describe(const Service& service) const {
  OfferState state{.status = ended, .offer = id, .shape = shape};
  if (!ended.ok()) return state;
  for (const Part& part : parts) {
    PartState& described =
        state.parts.emplace_back(PartState{.key = part.key,
                                           .length = part.lease->length(),
                                           .access = part.access,
                                           .staged = part.lease->path() == Path::kStaged,
                                           .confirm = NeedsArrival(*part.lease)});
    for (const char* device : service.devices()) {
      const Result<Lease*> own = part.On(device);
      std::string remote = own.ok() && *own != nullptr ? RemoteOf(**own, device) : "";
      if (own.ok() && remote.empty()) continue;
      described.keys.push_back(
          {device, HasKeysOn(*part.lease, device), own.status(), std::move(remote)});
    }
  }
  return state;
}

}  // namespace rdmareg::client::peer
