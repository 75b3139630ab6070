#include "client/registration.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>

#include "client/support/log.h"

namespace rdmareg::client {
namespace {

bool CanShare(const Request& one, const Request& other) {
  return one.access == other.access && one.flags == other.flags && one.devices == other.devices;
}

bool KeptLeasesMayBeWhy(const Status& refusal) {
  return refusal.reason() == Reason::kExhausted || refusal.reason() == Reason::kQuota;
}

bool AnotherPathMayDo(const Status& refusal) {
  return refusal.reason() == Reason::kUnsupported || refusal.reason() == Reason::kDevice ||
         refusal.reason() == Reason::kExhausted;
}

Status CheckRange(const Item& item) {
  if (item.length == 0)
    return Fail(Reason::kRange, "the length is 0; there is nothing to register");
  if (item.address + item.length < item.address) {
    return Fail(Reason::kRange, "%" PRIu64 " bytes at %#" PRIxPTR " overflow the address space",
                item.length, item.address);
  }
  return {};
}

}  // namespace

Result<Lease*> Registration::RunOne(Client& client, Item item) {
  Run(client, {&item, 1});
  return std::move(item.result);
}

Result<Lease*> Registration::FindCurrent(Client& client, const Item& item) {
  RDMAREG_TRY(CheckRange(item));
  if (item.address == 0) return nullptr;
  const Request& request = *item.request;
  if (!request.has(kUncachedFlags)) {
    if (client.cache_.Behind()) RDMAREG_TRY(client.FetchEvents());
    std::vector<const char*> devices;
    devices.reserve(request.devices.size());
    for (const std::string& device : request.devices) devices.push_back(device.c_str());
    const Query query{item.address, item.length, request.access, request.flags, devices};
    if (Lease* const lease = client.Find(query)) return lease;
  }
  ++client.misses_;
  return nullptr;
}

void Registration::Run(Client& client, std::span<Item> items) {
  const Result<std::shared_ptr<Connection>> connection = client.connection();
  Status hopeless = connection.status();
  std::vector<Miss> misses;
  for (Item& item : items) {
    item.result = hopeless.ok() ? FindCurrent(client, item) : hopeless;
    if (item.result.status().reason() == Reason::kTimeout) hopeless = item.result.status();
    if (!item.result.ok() || *item.result != nullptr) continue;
    misses.reserve(items.size());
    misses.push_back({.item = &item});
  }
  if (misses.empty()) return;

  Registration registration(client, *connection);
  const auto select = [&](auto predicate) {
    std::vector<Miss*> selected;
    for (Miss& miss : misses) {
      if (predicate(miss)) selected.push_back(&miss);
    }
    return selected;
  };
  registration.Attempt(select([](Miss&) { return true; }));

  const auto crowded = select([](Miss& miss) { return KeptLeasesMayBeWhy(miss.refusal); });
  if (!crowded.empty() && client.statistics().kept_count > 0 && client.Flush().ok()) {
    registration.Attempt(crowded);
  }
  registration.Attempt(select([](Miss& miss) {
    miss.second_path = miss.item->address != 0 && AnotherPathMayDo(miss.refusal) &&
                       miss.buffer->lookup != Buffer::Lookup::kTrusted;
    miss.first_refusal = miss.refusal;
    return miss.second_path;
  }));
  // Without a peer-memory module, a GPU's memory cannot be registered in place either.
  registration.Attempt(select([](Miss& miss) {
    return miss.second_path && !miss.refusal.ok() && miss.buffer->path == Path::kInPlace;
  }));
}

void Registration::Attempt(std::span<Miss* const> misses) {
  leaders_.clear();
  resolved_.clear();
  bytes_left_.reset();
  bytes_allocated_ = 0;
  std::vector<Claim> claims;
  std::vector<Miss*> claimants;
  for (Miss* const miss : misses) {
    Item& item = *miss->item;
    miss->leader = nullptr;
    miss->grant_offset = miss->offset = item.offset;
    miss->grant_length = item.length;
    Status located;
    if (item.buffer != nullptr) {
      miss->buffer = item.buffer;
    } else {
      located = item.address != 0 ? LocatePointer(*miss) : LocateDescriptor(*miss);
    }
    miss->refusal = {};

    Buffer* const buffer = miss->buffer.get();
    if (located.ok() && buffer != nullptr && buffer->read_only &&
        (item.request->access & ~kRemoteRead) != 0) {
      located = Fail(Reason::kDenied, "the memory is read-only; register it without write access");
    }
    if (!located.ok()) {
      item.result = located;
    } else if (buffer != nullptr && buffer->path == Path::kInPlace && miss->leader == nullptr) {
      Settle(*miss, buffer->RegisterInPlace(client_, miss->grant_offset, miss->grant_length,
                                            *item.request));
    } else if (miss->leader == nullptr) {
      claims.push_back(buffer != nullptr ? Claim::On(*buffer, miss->grant_offset,
                                                     miss->grant_length, *item.request)
                                         : Claim{item.fd, item.offset, item.length, item.request});
      claimants.push_back(miss);
    }
  }

  Submit(*connection_, claims);
  for (size_t i = 0; i < claims.size(); ++i) Settle(*claimants[i], std::move(claims[i].keys));

  Grants evicted;
  for (Miss* const miss : misses) {
    Item& item = *miss->item;
    if (const Miss* const leader = miss->leader) {
      miss->refusal = leader->refusal;
      item.result = leader->item->result;
      if (!item.result.ok()) continue;
      item.result = client_.cache_.Share(**item.result, miss->offset, item.length);
      --client_.misses_;
    } else if (item.result.ok() && item.address != 0 && item.request->has(RDMAREG_KEEP)) {
      for (auto& grant : client_.cache_.Keep(**item.result)) evicted.push_back(std::move(grant));
    }
  }
  static_cast<void>(client_.End(evicted));
}

Status Registration::LocatePointer(Miss& miss) {
  const Item& item = *miss.item;
  const Request& request = *item.request;
  const Path tried = miss.buffer != nullptr ? miss.buffer->path : Path();
  miss.buffer = nullptr;
  if (!miss.second_path && !request.has(RDMAREG_FORCE_STAGING)) {
    std::shared_ptr<Buffer> known = client_.buffers_.Find(item.address);
    if (known != nullptr && known->Contains(item.address, item.length)) {
      if (known->lookup == Buffer::Lookup::kTrusted || resolved_.contains(known) ||
          known->StillMapped(item.address, item.length)) {
        miss.buffer = std::move(known);
      } else {
        client_.Forget(known);
      }
    } else if (known != nullptr && known->lookup == Buffer::Lookup::kTrusted) {
      return Fail(Reason::kRange,
                  "%" PRIu64 " bytes at offset %" PRIu64
                  " run past the end of their allocation of %" PRIu64,
                  item.length, uint64_t{item.address - known->address}, known->size);
    }
  }
  if (miss.buffer == nullptr) {
    RDMAREG_ASSIGN(miss.buffer, ResolvePointer(client_, item.address, item.length, request,
                                               miss.first_refusal, tried));
    if (miss.buffer->lookup != Buffer::Lookup::kNever) {
      client_.buffers_.Insert(miss.buffer);
      resolved_.insert(miss.buffer);
    }
  }

  const Buffer& buffer = *miss.buffer;
  miss.grant_offset = miss.offset = item.address - buffer.address;
  if (request.exact() || buffer.lookup == Buffer::Lookup::kNever) return {};
  miss.grant_offset = 0;
  miss.grant_length = buffer.size;
  std::vector<const Miss*>& leaders = leaders_[&buffer];
  const auto leader = std::find_if(leaders.begin(), leaders.end(), [&](const Miss* earlier) {
    return CanShare(*earlier->item->request, request);
  });
  if (leader == leaders.end()) {
    leaders.push_back(&miss);
  } else {
    miss.leader = *leader;
  }
  return {};
}

Status Registration::LocateDescriptor(Miss& miss) {
  if (miss.item->request->has(RDMAREG_FORCE_STAGING)) {
    return Fail(Reason::kInvalid, "a descriptor cannot be staged; map it and register the pointer");
  }
  RDMAREG_ASSIGN(miss.file, OpenFile::Of(miss.item->fd));
  return AllocatePagesOf(miss);
}

// Pages count against the cgroup of whoever touches them first, which should not be the daemon.
// Any range that the daemon is going to refuse is left for it to explain.
Status Registration::AllocatePagesOf(const Miss& miss) {
  const Item& item = *miss.item;
  const OpenFile& file = miss.file;
  if (file.allocated >= file.size || item.length > std::min(file.size, HostMemoryBytes()) ||
      item.offset > file.size - item.length) {
    return {};
  }
  const int seals = fcntl(item.fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) return {};
  if (bytes_allocated_ + item.length > kBytesWithoutAsking) {
    if (!bytes_left_) {
      RDMAREG_ASSIGN(bytes_left_, BytesLeft(*connection_));
    }
    if (bytes_allocated_ + item.length > *bytes_left_) return {};
  }
  bytes_allocated_ += item.length;
  const int error = AllocatePages(item.fd, item.offset, item.length);
  if (error != ENOSPC && error != ENOMEM) return {};  // A read-only descriptor cannot, for one.
  return FailErrno(error, "cannot allocate %" PRIu64 " bytes of the memfd", item.length);
}

void Registration::Settle(Miss& miss, Result<Keys> keys) {
  Item& item = *miss.item;
  if (!keys.ok()) {
    item.result = miss.refusal = keys.status();
    return;
  }
  if (miss.buffer == nullptr) {
    miss.buffer = client_.descriptors_->Remember(item.fd, miss.file, keys->dmabuf);
  }
  RDMAREG_LOG("lease %" PRIu64 ": %" PRIu64 " bytes, access %#x: %s", keys->id, keys->length,
              keys->access, miss.buffer->why.c_str());
  auto grant = MakeGrant(client_, miss.buffer, miss.grant_offset,
                         Stamp(std::move(*keys), *connection_), *item.request);
  item.result = client_.cache_.Add(std::move(grant), miss.offset - miss.grant_offset, item.length);
}

std::shared_ptr<Grant> Registration::MakeGrant(Client& client, std::shared_ptr<Buffer> buffer,
                                               uint64_t offset, std::shared_ptr<const Keys> keys,
                                               const Request& request) {
  auto grant = std::make_shared<Grant>();
  grant->start = buffer->address == 0 ? 0 : buffer->address + offset;
  grant->length = keys->length;
  grant->exact = keys->exact;
  grant->whole = offset == 0 && keys->length == buffer->size;
  grant->findable = buffer->lookup != Buffer::Lookup::kNever && buffer->path != Path::kStaged &&
                    !request.has(kUncachedFlags);
  grant->owner = client.shared_from_this();
  grant->buffer = std::move(buffer);
  grant->offset = offset;
  grant->request = request;
  grant->keys = std::move(keys);
  return grant;
}

void Registration::Own(Lease& lease) {
  if (lease.buffer()->lookup == Buffer::Lookup::kNever) return;
  lease.owns_buffer_ = true;
  lease.client().buffers_.Insert(lease.buffer());
}

}  // namespace rdmareg::client
