// The C ABI: named buffers.
#include "client/names/names.h"

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "base/printable.h"
#include "client/abi/handles.h"
#include "client/abi/names.h"
#include "proto/name_rules.h"

namespace rdmareg::client::names {
namespace {

static_assert(RDMAREG_MAX_NAME == proto::kMaxNameBytes);
static_assert(RDMAREG_MAX_NAME_METADATA == proto::kMaxNameMetadataBytes);
static_assert(RDMAREG_NO_TIME_LIMIT == proto::kNoTimeLimitMs);

struct Listing : rdmareg_name_listing {
  std::deque<NameView> views;
  std::vector<const rdmareg_name_info*> pointers;
};

struct Exported : rdmareg_name_keys {
  explicit Exported(NameInfo name) : rdmareg_name_keys{}, view(std::move(name)) { info = &view; }

  Result<const rdmareg_remote*> Add(const Keys& keys, const char* device) {
    RDMAREG_ASSIGN(proto::RemoteMemory memory, RemoteOf(keys, device));
    return &remotes.emplace_back(std::move(memory));
  }

  NameView view;
  std::deque<rdmareg_remote> remotes;
  std::vector<const rdmareg_remote*> part_pointers;
};

}  // namespace

Status CheckFlags(uint32_t flags, uint32_t known) {
  if ((flags & ~known) == 0) return {};
  return Fail(Reason::kInvalid, "flags %#x has bits that this library does not know", flags);
}

Result<proto::RemoteMemory> RemoteOf(const Keys& keys, const char* device) {
  RDMAREG_ASSIGN(const Placement* const placement, keys.On(device));
  proto::RemoteMemory memory{
      .access = keys.access & ~kLocalWrite,
      .path = static_cast<uint32_t>(keys.dmabuf ? Path::kDmabuf : Path::kMemfd),
      .epoch = keys.epoch};
  for (const rdmareg_segment& segment : placement->segments) {
    memory.segments.push_back({segment.address, segment.length, segment.rkey});
  }
  return memory;
}

Status CheckSpelling(const char* name) {
  RDMAREG_TRY(NotNull(name, "name"));
  std::string fault = proto::FaultOfName(name);
  return fault.empty() ? Status() : Status(Reason::kInvalid, std::move(fault));
}

Result<std::string> ReadMetadata(const void* metadata, size_t length) {
  if (std::string fault = proto::FaultOfMetadata(length); !fault.empty()) {
    return Status(Reason::kInvalid, std::move(fault));
  }
  if (length == 0) return std::string();
  RDMAREG_TRY(NotNull(metadata, "metadata"));
  return std::string(static_cast<const char*>(metadata), length);
}

Result<NameOptions> OptionsOf(const rdmareg_name_options& given) {
  RDMAREG_TRY(CheckFlags(given.flags, RDMAREG_NAME_REPLACE | RDMAREG_NAME_RELAXED_ORDERING));
  RDMAREG_ASSIGN(std::string metadata, ReadMetadata(given.metadata, given.metadata_length));
  const bool relaxed = (given.flags & RDMAREG_NAME_RELAXED_ORDERING) != 0;
  const rdmareg_register_options keys{.size = sizeof keys,
                                      .access = given.access,
                                      .flags = relaxed ? uint32_t{RDMAREG_RELAXED_ORDERING} : 0,
                                      .devices = given.devices,
                                      .device_count = given.device_count};
  RDMAREG_ASSIGN(RegisterOptions checked, ReadOptions(&keys));
  return NameOptions{std::move(checked), std::move(metadata), given.ttl_ms,
                     (given.flags & RDMAREG_NAME_REPLACE) != 0};
}

const rdmareg_name_listing* NewListing(std::vector<NameInfo> names) {
  auto made = std::make_unique<Listing>();
  for (NameInfo& name : names) made->pointers.push_back(&made->views.emplace_back(std::move(name)));
  made->names = made->pointers.data();
  made->count = made->pointers.size();
  return made.release();
}

extern "C" {

rdmareg_reason rdmareg_name_create(rdmareg_client* client, const char* name, size_t length,
                                   const rdmareg_name_options* options, rdmareg_lease** lease) {
  return GiveLease(client, lease, [&](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const rdmareg_name_options given, ReadSized(options));
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_ASSIGN(const NameOptions ours, OptionsOf(given));
    return Create(self, name, length, given.gpu, ours);
  });
}

rdmareg_reason rdmareg_name_add_part(const rdmareg_lease* draft, size_t length, const char* gpu,
                                     rdmareg_lease** lease) {
  return GiveLease(draft, lease, [&](const Lease& self) { return AddPart(self, length, gpu); });
}

rdmareg_reason rdmareg_name_commit(const rdmareg_lease* draft,
                                   const rdmareg_commit_options* options) {
  return With(draft, [&](const Lease& self) -> Status {
    RDMAREG_ASSIGN(const rdmareg_commit_options given, ReadSized(options));
    return Commit(self, {given.stream, given.event}, gpu::DeadlineIn(given.timeout_ms));
  });
}

rdmareg_reason rdmareg_name_share(rdmareg_client* client, const char* name, const void* pointer,
                                  size_t length, const rdmareg_name_options* options,
                                  rdmareg_lease** lease) {
  return GiveLease(client, lease, [&](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const rdmareg_name_options given, ReadSized(options));
    if (given.gpu != nullptr || given.ttl_ms != 0) {
      return Fail(
          Reason::kInvalid,
          "shared memory stays on its GPU and ends with its lease; give no GPU or time limit");
    }
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_ASSIGN(const NameOptions ours, OptionsOf(given));
    return Share(self, name, pointer, length, ours);
  });
}

rdmareg_reason rdmareg_name_open(rdmareg_client* client, const char* name,
                                 const rdmareg_open_options* options, rdmareg_lease** lease) {
  return GiveLease(client, lease, [&](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const rdmareg_open_options given, ReadSized(options));
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_TRY(CheckFlags(given.flags, RDMAREG_OPEN_WRITABLE));
    return Open(self, name, given.gpu,
                {.version = given.version,
                 .part = given.part,
                 .writable = (given.flags & RDMAREG_OPEN_WRITABLE) != 0,
                 .or_revision = true,
                 .wait = std::chrono::milliseconds(given.wait_ms)});
  });
}

rdmareg_reason rdmareg_name_remove(rdmareg_client* client, const char* name) {
  return WithConnection(client, [&](Connection& connection) {
    RDMAREG_TRY(CheckSpelling(name));
    return RemoveName(connection, name);
  });
}

rdmareg_reason rdmareg_name_hold_memory(const rdmareg_lease* lease, rdmareg_memory_hold** hold) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_TRY(NotNull(hold, "hold"));
    RDMAREG_TRY(NameOf(self).status());
    *hold = new rdmareg_memory_hold{.buffer = self.buffer()};
    return {};
  });
}

rdmareg_reason rdmareg_name_of(const rdmareg_lease* lease, const rdmareg_name_info** info,
                               uint32_t* part) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_TRY(NotNull(info, "info"));
    RDMAREG_ASSIGN(const Named* const named, NameOf(self));
    *info = &*named->view;
    if (part != nullptr) *part = named->part;
    return {};
  });
}

rdmareg_reason rdmareg_name_list(rdmareg_client* client, const char* prefix,
                                 const rdmareg_name_listing** listing) {
  return WithConnection(client, [&](Connection& connection) -> Status {
    RDMAREG_TRY(NotNull(listing, "listing"));
    RDMAREG_ASSIGN(auto found, ListNames(connection, Printable(prefix == nullptr ? "" : prefix)));
    *listing = NewListing(std::move(found));
    return {};
  });
}

void rdmareg_name_listing_free(const rdmareg_name_listing* listing) {
  delete static_cast<const Listing*>(listing);
}

rdmareg_reason rdmareg_name_export(rdmareg_client* client, const char* name, const char* device,
                                   const rdmareg_name_keys** keys) {
  return WithConnection(client, [&](Connection& connection) -> Status {
    RDMAREG_TRY(NotNull(keys, "keys"));
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_ASSIGN(ExportedName exported, ExportName(connection, name));
    auto made = std::make_unique<Exported>(std::move(exported.info));
    for (const Keys& part : exported.parts) {
      RDMAREG_ASSIGN(made->part_pointers.emplace_back(), made->Add(part, device));
    }
    RDMAREG_ASSIGN(made->stamp, made->Add(exported.stamp, device));
    made->parts = made->part_pointers.data();
    made->epoch = connection.epoch();
    *keys = made.release();
    return {};
  });
}

void rdmareg_name_keys_free(const rdmareg_name_keys* keys) {
  delete static_cast<const Exported*>(keys);
}

rdmareg_reason rdmareg_name_keep_endpoint(rdmareg_endpoint* endpoint, const char* name) {
  return With(endpoint, [&](const Endpoint& self) {
    RDMAREG_TRY(CheckSpelling(name));
    return KeepEndpoint(self.queue()->connection(), name, self.traits().id);
  });
}

rdmareg_reason rdmareg_name_drop_endpoint(rdmareg_client* client, const char* name, uint64_t id) {
  return WithConnection(client, [&](Connection& connection) {
    RDMAREG_TRY(CheckSpelling(name));
    return DropEndpoint(connection, name, id);
  });
}

rdmareg_reason rdmareg_name_resume_endpoint(rdmareg_client* client, const char* name, uint64_t id,
                                            rdmareg_endpoint** endpoint) {
  return With(client, [&](rdmareg_client& self) -> Status {
    RDMAREG_TRY(NotNull(endpoint, "endpoint"));
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_ASSIGN(auto object, self.transfers.ResumeEndpoint(name, id));
    *endpoint = new rdmareg_endpoint{std::move(object)};
    return {};
  });
}

}  // extern "C"

}  // namespace rdmareg::client::names
