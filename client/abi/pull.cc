// The C ABI: manifests and pulls.
#include "rdmareg/pull.h"

#include <deque>
#include <memory>
#include <span>
#include <utility>

#include "client/abi/names.h"
#include "client/abi/peers.h"
#include "client/names/manifest_source.h"
#include "client/peer/name_source.h"

namespace rdmareg::client::names {
namespace {

// It owns all that the C struct points to.
struct ManifestView : rdmareg_manifest {
  explicit ManifestView(Manifest given) : owned(std::move(given)), owned_stamp(owned.stamp) {
    for (const Manifest::Part& part : owned.parts) {
      part_pointers.push_back(&remotes.emplace_back(part.remote));
      gpu_pointers.push_back(part.gpu.c_str());
    }
    static_cast<rdmareg_manifest&>(*this) = {.size = sizeof(rdmareg_manifest),
                                             .name = owned.name.c_str(),
                                             .version = owned.version,
                                             .epoch = owned.epoch,
                                             .metadata = owned.metadata.data(),
                                             .metadata_length = owned.metadata.size(),
                                             .parts = part_pointers.data(),
                                             .gpus = gpu_pointers.data(),
                                             .part_count = remotes.size(),
                                             .stamp = &owned_stamp};
  }

  const Manifest owned;
  const rdmareg_remote owned_stamp;
  std::deque<rdmareg_remote> remotes;
  std::vector<const rdmareg_remote*> part_pointers;
  std::vector<const char*> gpu_pointers;
};

Result<Manifest> ReadManifest(const rdmareg_manifest* manifest) {
  RDMAREG_TRY(NotNull(manifest, "manifest"));
  RDMAREG_ASSIGN(const rdmareg_manifest given, ReadSized(manifest));
  RDMAREG_TRY(NotNull(given.name, "name"));
  RDMAREG_TRY(NotNull(given.parts, "parts"));
  RDMAREG_TRY(NotNull(given.gpus, "gpus"));
  RDMAREG_TRY(NotNull(given.stamp, "stamp"));
  Manifest ours{.name = given.name,
                .version = given.version,
                .epoch = given.epoch,
                .stamp = given.stamp->memory};
  RDMAREG_ASSIGN(ours.metadata, ReadMetadata(given.metadata, given.metadata_length));
  for (size_t i = 0; i < given.part_count; ++i) {
    RDMAREG_TRY(NotNull(given.parts[i], "parts[i]"));
    ours.parts.push_back({given.parts[i]->memory, given.gpus[i] != nullptr ? given.gpus[i] : ""});
  }
  return ours;
}

Result<PullOptions> PullOptionsOf(const rdmareg_pull_options& given) {
  RDMAREG_TRY(CheckFlags(given.flags, RDMAREG_PULL_IN_PLACE | RDMAREG_PULL_TO_HOST));
  if (given.name != nullptr) RDMAREG_TRY(CheckSpelling(given.name));
  PullOptions ours{.name = given.name != nullptr ? given.name : "",
                   .in_place = (given.flags & RDMAREG_PULL_IN_PLACE) != 0,
                   .instance = given.instance,
                   .chunk_bytes = given.chunk_bytes,
                   .timeout_ms = given.timeout_ms};
  RDMAREG_ASSIGN(rdmareg_name_options copy, ReadSized(given.copy));
  if (given.copy == nullptr) copy.access = RDMAREG_ACCESS_REMOTE_READ;
  RDMAREG_ASSIGN(ours.creation, OptionsOf(copy));
  if (copy.metadata != nullptr) ours.metadata = ours.creation.metadata;
  const bool to_host = (given.flags & RDMAREG_PULL_TO_HOST) != 0;
  if (to_host && copy.gpu != nullptr) {
    return Fail(Reason::kInvalid, "the copy cannot be both on a GPU and in host memory");
  }
  if (to_host || copy.gpu != nullptr) ours.place = to_host ? "" : copy.gpu;
  if (given.tensor_count > 0) RDMAREG_TRY(NotNull(given.tensors, "tensors"));
  for (const char* pattern : std::span(given.tensors, given.tensor_count)) {
    RDMAREG_TRY(NotNull(pattern, "tensors[i]"));
    ours.tensors.emplace_back(pattern);
  }
  if (given.progress != nullptr) {
    ours.progress = [given](uint64_t done, uint64_t total) {
      return given.progress(done, total, given.context) == 0;
    };
  }
  return ours;
}

}  // namespace

extern "C" {

rdmareg_reason rdmareg_server_offer_names(rdmareg_server* server, const char* pattern) {
  return With(server, [&](rdmareg_server& self) {
    return self.object->OfferNames(pattern != nullptr ? pattern : "*");
  });
}

rdmareg_reason rdmareg_peer_pull(rdmareg_peer* peer, const char* name,
                                 const rdmareg_pull_options* options, rdmareg_lease** lease) {
  return GiveLease(peer, lease, [&](rdmareg_peer& self) -> Result<Lease*> {
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_ASSIGN(const rdmareg_pull_options given, ReadSized(options));
    RDMAREG_ASSIGN(const PullOptions ours, PullOptionsOf(given));
    peer::NameSource source(*self.client, *self.object, given.timeout_ms);
    RDMAREG_TRY(source.Open(name, given.seen, std::chrono::milliseconds(given.wait_ms)));
    return Pull(*self.client, source, ours);
  });
}

rdmareg_reason rdmareg_name_manifest(rdmareg_client* client, const char* name, const char* device,
                                     const rdmareg_manifest** manifest) {
  return WithConnection(client, [&](Connection& connection) -> Status {
    RDMAREG_TRY(NotNull(manifest, "manifest"));
    RDMAREG_TRY(CheckSpelling(name));
    RDMAREG_ASSIGN(const ExportedName exported, ExportName(connection, name));
    const NameInfo& info = exported.info;
    Manifest made{info.name, info.revision, connection.epoch(), info.metadata};
    for (size_t i = 0; i < info.parts.size(); ++i) {
      RDMAREG_ASSIGN(proto::RemoteMemory remote, RemoteOf(exported.parts[i], device));
      made.parts.push_back({std::move(remote), info.parts[i].gpu});
    }
    RDMAREG_ASSIGN(made.stamp, RemoteOf(exported.stamp, device));
    *manifest = new ManifestView(std::move(made));
    return {};
  });
}

rdmareg_reason rdmareg_manifest_serialize(const rdmareg_manifest* manifest, void* bytes,
                                          size_t capacity, size_t* length) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Manifest ours, ReadManifest(manifest));
    return CopyOut(ours.Serialize(), bytes, capacity, length);
  });
}

rdmareg_reason rdmareg_manifest_parse(const void* bytes, size_t length,
                                      const rdmareg_manifest** manifest) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(manifest, "manifest"));
    if (length > 0) RDMAREG_TRY(NotNull(bytes, "bytes"));
    RDMAREG_ASSIGN(Manifest parsed, Manifest::Parse({static_cast<const char*>(bytes), length}));
    *manifest = new ManifestView(std::move(parsed));
    return {};
  });
}

void rdmareg_manifest_free(const rdmareg_manifest* manifest) {
  delete static_cast<const ManifestView*>(manifest);
}

rdmareg_reason rdmareg_pull(rdmareg_endpoint* endpoint, const rdmareg_manifest* manifest,
                            const rdmareg_pull_options* options, rdmareg_lease** lease) {
  return GiveLease(endpoint, lease, [&](Endpoint& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const Manifest described, ReadManifest(manifest));
    RDMAREG_ASSIGN(const rdmareg_pull_options given, ReadSized(options));
    if (given.seen != 0 || given.wait_ms != 0) {
      return Fail(Reason::kInvalid, "a manifest is of one version; only a peer's pull can wait");
    }
    RDMAREG_ASSIGN(const PullOptions ours, PullOptionsOf(given));
    ManifestSource source(self, described, given.timeout_ms);
    return Pull(self.client(), source, ours);
  });
}

}  // extern "C"

}  // namespace rdmareg::client::names
