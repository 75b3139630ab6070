#include "client/session/registrar.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <list>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace rdmareg::client {
namespace {

bool CanShare(const RegisterOptions& one, const RegisterOptions& other) {
  return one.access == other.access && one.flags == other.flags && one.devices == other.devices;
}

// The cache's answer once it has caught up with the daemon, or NULL.
Result<Lease*> FindCurrent(Client& client, const BatchItem& item) {
  if (item.length == 0)
    return Fail(Reason::kRange, "the length is 0; there is nothing to register");
  if (item.address + item.length < item.address) {
    return Fail(Reason::kRange, "%" PRIu64 " bytes at %#" PRIxPTR " overflow the address space",
                item.length, item.address);
  }
  if (item.address == 0) return nullptr;
  const RegisterOptions& options = *item.options;
  if (!options.has(kUncachedFlags)) {
    if (client.cache().Behind()) RDMAREG_TRY(client.FetchEvents());
    std::vector<const char*> devices;
    devices.reserve(options.devices.size());
    for (const std::string& device : options.devices) devices.push_back(device.c_str());
    const Query query{item.address, item.length, options.access, options.flags, devices};
    if (Lease* const lease = client.Find(query)) return lease;
  }
  client.cache().CountMiss();
  return nullptr;
}

// `keys` cover `buffer` from `offset` on.
std::shared_ptr<Registration> MakeRegistration(Client& client, std::shared_ptr<Buffer> buffer,
                                               uint64_t offset, Keys keys,
                                               const RegisterOptions& options) {
  auto registration = std::make_shared<Registration>();
  registration->start = buffer->address == 0 ? 0 : buffer->address + offset;
  registration->length = keys.length;
  registration->exact = keys.exact;
  registration->whole = offset == 0 && keys.length == buffer->size;
  registration->findable = buffer->lookup != Buffer::Lookup::kNever &&
                           buffer->path != Path::kStaged && !options.has(kUncachedFlags);
  registration->owner = client.shared_from_this();
  registration->buffer = std::move(buffer);
  registration->offset = offset;
  registration->options = options;
  registration->keys = std::make_shared<const Keys>(std::move(keys));
  return registration;
}

// Lets addresses in the buffer of `lease` be found until that lease is released.
Lease* OwnBuffer(Client& client, Lease* lease) {
  if (lease->buffer()->lookup != Buffer::Lookup::kNever) {
    lease->OwnBuffer();
    client.resolver().Insert(lease->buffer());
  }
  return lease;
}

// An item that missed the cache.
struct Miss {
  BatchItem* item = nullptr;
  Status refusal;  // Of the last attempt, if another could fare better.
  bool second_path = false;
  bool last_path = false;
  Status first_refusal;  // Why it needs one.

  // These belong to one attempt.
  std::shared_ptr<Buffer> buffer;
  OpenFile file;
  StagingGroup* group = nullptr;
  uint64_t offset = 0;         // Of the item in the buffer.
  uint64_t region_offset = 0;  // What to register.
  uint64_t region_length = 0;
  const Miss* leader = nullptr;  // An earlier one, whose registration serves this one too.
};

bool AnotherPathMayDo(const Miss& miss) {
  const Buffer* const buffer = miss.buffer.get();
  const Reason reason = miss.refusal.reason();
  if (buffer != nullptr && buffer->lookup == Buffer::Lookup::kTrusted) return false;
  // A narrower export is charged less.
  if (reason == Reason::kQuota && buffer != nullptr) {
    return buffer->path == Path::kDmabuf && buffer->size > miss.item->length;
  }
  return reason == Reason::kUnsupported || reason == Reason::kDevice ||
         reason == Reason::kExhausted;
}

// One attempt to register some of a batch's misses.
class Registrar {
 public:
  Registrar(Client& client, Connection& connection) : client_(client), connection_(connection) {}

  void Run(std::span<Miss* const> misses);

 private:
  void GroupOverlaps(std::span<Miss* const> misses);
  Status LocatePointer(Miss& miss);
  Status LocateDescriptor(Miss& miss);
  Status AllocatePagesOf(const Miss& miss);
  void RecordResult(Miss& miss, Result<Keys> keys);

  Client& client_;
  Connection& connection_;
  std::list<StagingGroup> groups_;
  std::unordered_map<const Buffer*, std::vector<const Miss*>> leaders_;
  // What the driver described during this attempt, and so need not confirm for each item.
  std::unordered_set<std::shared_ptr<Buffer>> resolved_;
  uint64_t bytes_allocated_ = 0;
  std::optional<uint64_t> bytes_left_;
};

void Registrar::Run(std::span<Miss* const> misses) {
  GroupOverlaps(misses);
  std::vector<RegisterItem> items;
  std::vector<Miss*> owners;
  Status given_up;
  for (Miss* const miss : misses) {
    BatchItem& item = *miss->item;
    miss->leader = nullptr;
    miss->region_offset = miss->offset = item.offset;
    miss->region_length = item.length;
    Status located = given_up;
    if (item.buffer != nullptr) {
      miss->buffer = item.buffer;
    } else if (located.ok()) {
      located = item.address != 0 ? LocatePointer(*miss) : LocateDescriptor(*miss);
    }
    miss->refusal = LacksRoom(located) ? located : Status();
    if (GaveUp(located)) given_up = located;

    Buffer* const buffer = miss->buffer.get();
    if (located.ok() && buffer != nullptr && buffer->read_only &&
        (item.options->access & ~kRemoteRead) != 0) {
      located = Fail(Reason::kDenied, "the memory is read-only; register it without write access");
    }
    if (!located.ok()) {
      item.result = located;
    } else if (buffer != nullptr && buffer->path == Path::kInPlace && miss->leader == nullptr) {
      RecordResult(*miss, buffer->RegisterInPlace(connection_, miss->region_offset,
                                                  miss->region_length, *item.options));
    } else if (miss->leader == nullptr) {
      items.push_back(buffer != nullptr
                          ? buffer->ItemFor(buffer->fd(), miss->region_offset, miss->region_length,
                                            *item.options)
                          : RegisterItem{item.fd, item.offset, item.length, item.options});
      owners.push_back(miss);
    }
  }

  RegisterItems(connection_, items);
  for (size_t i = 0; i < items.size(); ++i) RecordResult(*owners[i], std::move(items[i].keys));

  Registrations evicted;
  for (Miss* const miss : misses) {
    BatchItem& item = *miss->item;
    if (const Miss* const leader = miss->leader) {
      miss->refusal = leader->refusal;
      item.result = leader->item->result;
      if (!item.result.ok()) continue;
      item.result = client_.cache().Share(**item.result, miss->offset, item.length);
    } else if (item.result.ok() && item.address != 0 && item.options->has(RDMAREG_KEEP)) {
      for (auto& registration : client_.cache().Keep(**item.result))
        evicted.push_back(std::move(registration));
    }
  }
  static_cast<void>(client_.End(evicted));
}

// Groups the items that overlap, of those that may be staged for peers to write.
void Registrar::GroupOverlaps(std::span<Miss* const> misses) {
  std::vector<Miss*> sorted;
  for (Miss* const miss : misses) {
    miss->group = nullptr;
    const RegisterOptions& options = *miss->item->options;
    if (miss->item->address != 0 && (options.access & kRemoteModify) != 0 &&
        options.has(RDMAREG_ALLOW_STAGING | RDMAREG_FORCE_STAGING)) {
      sorted.push_back(miss);
    }
  }
  std::ranges::sort(sorted, {}, [](const Miss* miss) { return miss->item->address; });
  for (Miss* const miss : sorted) {
    const uintptr_t start = miss->item->address;
    if (groups_.empty() || groups_.back().end <= start) groups_.push_back({start, start});
    miss->group = &groups_.back();
    miss->group->end = std::max(miss->group->end, start + miss->item->length);
  }
}

Status Registrar::LocatePointer(Miss& miss) {
  const BatchItem& item = *miss.item;
  const RegisterOptions& options = *item.options;
  const Path tried = miss.buffer != nullptr ? miss.buffer->path : Path();
  miss.buffer = nullptr;
  if (!miss.second_path && !options.has(RDMAREG_FORCE_STAGING)) {
    std::shared_ptr<Buffer> known = client_.resolver().Find(item.address);
    if (known != nullptr && known->Contains(item.address, item.length)) {
      if (known->lookup == Buffer::Lookup::kTrusted || resolved_.contains(known) ||
          known->StillMapped(item.address, item.length)) {
        miss.buffer = std::move(known);
      } else {
        static_cast<void>(client_.End(client_.Forget(known)));
      }
    } else if (known != nullptr && known->lookup == Buffer::Lookup::kTrusted) {
      return Fail(Reason::kRange,
                  "%" PRIu64 " bytes at offset %" PRIu64
                  " run past the end of their allocation of %" PRIu64,
                  item.length, uint64_t{item.address - known->address}, known->size);
    }
  }
  if (miss.buffer == nullptr) {
    RDMAREG_ASSIGN(miss.buffer, client_.resolver().Resolve(
                                    {connection_, item.address, item.length, options, miss.group},
                                    miss.first_refusal, tried, miss.last_path));
    if (miss.buffer->lookup != Buffer::Lookup::kNever) {
      client_.resolver().Insert(miss.buffer);
      resolved_.insert(miss.buffer);
    }
  }

  const Buffer& buffer = *miss.buffer;
  miss.region_offset = miss.offset = item.address - buffer.address;
  if (options.exact() || buffer.lookup == Buffer::Lookup::kNever) return {};
  miss.region_offset = 0;
  miss.region_length = buffer.size;
  std::vector<const Miss*>& leaders = leaders_[&buffer];
  const auto leader = std::find_if(leaders.begin(), leaders.end(), [&](const Miss* earlier) {
    return CanShare(*earlier->item->options, options);
  });
  if (leader == leaders.end()) {
    leaders.push_back(&miss);
  } else {
    miss.leader = *leader;
  }
  return {};
}

Status Registrar::LocateDescriptor(Miss& miss) {
  if (miss.item->options->has(RDMAREG_FORCE_STAGING)) {
    return Fail(Reason::kInvalid, "a descriptor cannot be staged; map it and register the pointer");
  }
  RDMAREG_ASSIGN(miss.file, OpenFile::Of(miss.item->fd));
  return AllocatePagesOf(miss);
}

// Pages count against the cgroup of whoever touches them first, which should not be the daemon.
// Any range that the daemon is going to refuse is left for it to explain.
Status Registrar::AllocatePagesOf(const Miss& miss) {
  const BatchItem& item = *miss.item;
  const OpenFile& file = miss.file;
  if (file.allocated >= file.size || item.length > std::min(file.size, HostMemoryBytes()) ||
      item.offset > file.size - item.length) {
    return {};
  }
  const int seals = fcntl(item.fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) return {};
  if (bytes_allocated_ + item.length > kBytesWithoutAsking) {
    if (!bytes_left_) {
      RDMAREG_ASSIGN(bytes_left_, BytesLeft(connection_));
    }
    if (bytes_allocated_ + item.length > *bytes_left_) return {};
  }
  bytes_allocated_ += item.length;
  const int error = AllocatePages(item.fd, item.offset, item.length);
  // Other failures are left to the daemon. A read-only descriptor cannot allocate, for one.
  if (error != ENOSPC && error != ENOMEM && error != ECANCELED) return {};
  return FailErrno(error, "cannot allocate %" PRIu64 " bytes of the memfd", item.length);
}

void Registrar::RecordResult(Miss& miss, Result<Keys> keys) {
  BatchItem& item = *miss.item;
  if (!keys.ok()) {
    item.result = miss.refusal = keys.status();
    return;
  }
  if (miss.buffer == nullptr) {
    miss.buffer = client_.descriptors().Remember(item.fd, miss.file, keys->dmabuf);
  }
  RDMAREG_LOG("lease %" PRIu64 ": %" PRIu64 " bytes, access %#x: %s", keys->id, keys->length,
              keys->access, miss.buffer->why.c_str());
  auto registration =
      MakeRegistration(client_, miss.buffer, miss.region_offset, std::move(*keys), *item.options);
  item.result =
      client_.cache().Add(std::move(registration), miss.offset - miss.region_offset, item.length);
}

}  // namespace

void RegisterBatch(Client& client, std::span<BatchItem> items) {
  client.RunReleaseCallbacks();
  const Result<std::shared_ptr<Connection>> connection = client.connection();
  Status hopeless = connection.status();
  std::vector<Miss> misses;
  for (BatchItem& item : items) {
    item.result = hopeless.ok() ? FindCurrent(client, item) : hopeless;
    if (GaveUp(item.result.status())) hopeless = item.result.status();
    if (!item.result.ok() || *item.result != nullptr) continue;
    misses.reserve(items.size());
    misses.push_back({.item = &item});
  }

  const auto attempt = [&](auto wanted) {
    std::vector<Miss*> selected;
    for (Miss& miss : misses) {
      if (wanted(miss)) selected.push_back(&miss);
    }
    if (!selected.empty()) Registrar(client, **connection).Run(selected);
  };
  attempt([](Miss&) { return true; });

  const auto crowded = [](const Miss& miss) { return LacksRoom(miss.refusal); };
  if (std::any_of(misses.begin(), misses.end(), crowded) && client.MakeRoom()) attempt(crowded);
  attempt([](Miss& miss) {
    miss.second_path = miss.item->address != 0 && AnotherPathMayDo(miss);
    miss.first_refusal = miss.refusal;
    return miss.second_path;
  });
  // Without a peer-memory module, a GPU's memory cannot be registered in place either, and BAR1
  // may have no room even for a narrow export.
  attempt([](Miss& miss) {
    miss.last_path = true;
    return miss.second_path && !miss.refusal.ok() && miss.buffer != nullptr &&
           (miss.buffer->path == Path::kInPlace ||
            (miss.buffer->path == Path::kDmabuf && miss.refusal.reason() == Reason::kExhausted));
  });
}

Result<Lease*> Register(Client& client, BatchItem item) {
  RegisterBatch(client, {&item, 1});
  return std::move(item.result);
}

Result<Lease*> Lookup(Client& client, const BatchItem& item) {
  RDMAREG_TRY(client.connection().status());
  RDMAREG_ASSIGN(Lease* const lease, FindCurrent(client, item));
  if (lease != nullptr) return lease;
  return Fail(Reason::kNotFound,
              "no registration with these options covers the %" PRIu64 " bytes at %#" PRIxPTR,
              item.length, item.address);
}

Result<Lease*> Allocate(Client& client, uint64_t length, const RegisterOptions& options) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  RDMAREG_TRY(client.WithRoom([&] { return CheckQuota(*connection, length); }));
  RDMAREG_ASSIGN(SharedMemory memory, SharedMemory::Allocate(length));
  auto buffer = std::make_shared<HostBuffer>(std::move(memory));
  buffer->size = length;
  return RegisterBuffer(client, std::move(buffer), length, options);
}

Result<Lease*> RegisterBuffer(Client& client, std::shared_ptr<Buffer> buffer, uint64_t length,
                              const RegisterOptions& options) {
  RDMAREG_ASSIGN(
      Lease* const lease,
      Register(client, {.buffer = std::move(buffer), .length = length, .options = &options}));
  return OwnBuffer(client, lease);
}

Lease* AdoptNamed(Client& client, Keys keys, std::shared_ptr<Buffer> buffer, uint32_t flags,
                  Renewal renew) {
  const uint64_t length = keys.length;
  const RegisterOptions options{.access = keys.access, .flags = flags};
  auto registration = MakeRegistration(client, std::move(buffer), 0, std::move(keys), options);
  registration->named = true;
  registration->renew = renew;
  return OwnBuffer(client, client.cache().Add(std::move(registration), 0, length));
}

}  // namespace rdmareg::client
