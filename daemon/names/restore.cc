#include "daemon/names/restore.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "daemon/names/messages.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr absl::Duration kRestoreTimeout = absl::Minutes(1);
constexpr size_t kMaxIndexBytes = 64 << 10;
constexpr uint64_t kNoClient = 0;

using Descriptors = std::map<std::string, UniqueFd>;  // By label.

absl::StatusOr<v1::StoredName> ReadIndex(VersionId version, const Descriptors& descriptors) {
  const auto file = descriptors.find(IndexLabel(version));
  if (file == descriptors.end()) return Error(Reason::kNotFound, "it has no index");
  std::string bytes(kMaxIndexBytes, '\0');
  const ssize_t size = pread(file->second.get(), bytes.data(), bytes.size(), 0);
  v1::StoredName index;
  const bool parsed = size > 0 && index.ParseFromArray(bytes.data(), static_cast<int>(size));
  if (parsed && index.format() > kStoredNameFormat) {
    return Error(Reason::kVersion, "its index has format %d, and this daemon reads up to %d",
                 index.format(), kStoredNameFormat);
  }
  const v1::Name& name = index.name();
  if (!parsed || index.format() == 0 || index.tenant().empty() || name.version() != version ||
      !CheckName(name.name()).ok() || name.parts_size() != index.has_shareable_size()) {
    return Error(Reason::kInvalid, "its index is damaged");
  }
  return index;
}

DeviceList UsableDevices(const DeviceSet& devices, const Tenant& tenant) {
  DeviceList usable = devices.devices();
  std::erase_if(usable, [&](const auto& device) {
    return !tenant.policy()->AllowsDevice(device->name()) || !device->CheckAlive().ok();
  });
  return usable;
}

// Its own devices, as far as they are still to be had, or else another. The keys change anyway.
absl::StatusOr<NameVersion::Domains> DomainsFor(const DeviceSet& devices,
                                                const RestoreTarget& target, const v1::Name& name) {
  const DeviceList usable = UsableDevices(devices, *target.tenant);
  if (usable.empty()) return Error(Reason::kDevice, "the tenant has no device");
  DeviceList chosen;
  for (const std::string& wanted : name.devices()) {
    std::copy_if(usable.begin(), usable.end(), std::back_inserter(chosen),
                 [&](const auto& device) { return device->name() == wanted; });
  }
  if (chosen.empty()) chosen.push_back(usable.front());
  NameVersion::Domains domains;
  for (const auto& device : chosen) {
    ASSIGN_OR_RETURN(domains.emplace_back(), target.domains->On(*device));
  }
  return domains;
}

absl::Status Restore(const DeviceSet& devices, const RestoreTarget& target,
                     const v1::StoredName& index, Descriptors descriptors) {
  // A limit that has been lowered takes nothing away, and a restart must not change that.
  const Quota::Waiver waiver;
  const v1::Name& name = index.name();
  const auto take = [&](const std::string& label) -> absl::StatusOr<TenantFd> {
    auto found = descriptors.extract(label);
    if (!found) return Error(Reason::kNotFound, "its descriptor %s is not in the store", label);
    ASSIGN_OR_RETURN(Charge charge, target.tenant->quota().Reserve(Resource::kDescriptors));
    return TenantFd{std::move(charge), std::move(found.mapped())};
  };

  ASSIGN_OR_RETURN(NameVersion::Domains domains, DomainsFor(devices, target, name));
  NameTerms terms{.name = name.name(),
                  .version = name.version(),
                  .revision = name.revision(),
                  .metadata = name.metadata(),
                  .ttl = TimeLimit(absl::Milliseconds(name.ttl_ms())),
                  .access = name.access(),
                  .relaxed = name.relaxed_ordering(),
                  .origin = index.origin()};
  ASSIGN_OR_RETURN(const NameTable::Hold hold,
                   target.names->Begin(std::move(terms), std::move(domains), kNoClient, false));
  for (int i = 0; i < name.parts_size(); ++i) {
    ASSIGN_OR_RETURN(PartTerms part_terms, ReadPart(name.parts(i)));
    ASSIGN_OR_RETURN(TenantFd buffer, take(BufferLabel(name.version(), i)));
    ASSIGN_OR_RETURN(TenantFd shareable,
                     index.has_shareable(i) ? take(ShareableLabel(name.version(), i)) : TenantFd());
    ASSIGN_OR_RETURN(auto part, NamePart::Accept(target.tenant, std::move(part_terms),
                                                 std::move(buffer), std::move(shareable)));
    RETURN_IF_ERROR(hold->version().Add(std::move(part)).status());
  }
  if (auto state = descriptors.extract(StateLabel(name.version()))) {
    ASSIGN_OR_RETURN(Charge charge, target.tenant->quota().Reserve(Resource::kDescriptors));
    RETURN_IF_ERROR(hold->version().RestoreStateFile(
        StateFile({std::move(charge), std::move(state.mapped())})));
  }
  return target.names->Commit(name.name(), name.version(), kNoClient);
}

void RestoreOrReport(const DeviceSet& devices, NameStore& store, const RestoreTarget& target,
                     const v1::StoredName& index, Descriptors descriptors) {
  const std::string& name = index.name().name();
  const absl::Status restored = Restore(devices, target, index, std::move(descriptors));
  if (restored.ok())
    return Log(Severity::kInfo, "restored name %s of tenant %s", name, index.tenant());
  // A shutdown is no fault of the entry's.
  if (ReasonOf(restored) == Reason::kUnavailable) return;
  Log(Severity::kError, "cannot restore name %s of tenant %s: %s", name, index.tenant(),
      restored.message());
  target.names->NoteLost(
      name, Error(Reason::kNotFound, "the daemon could not restore it (%s)", restored.message()));
  store.Unstore(index.name().version());
}

// The newest first.
std::map<VersionId, Descriptors, std::greater<>> Sort(std::vector<Inherited::Stored> stored) {
  std::map<VersionId, Descriptors, std::greater<>> versions;
  for (Inherited::Stored& item : stored) {
    const size_t dot = item.name.find('.');
    VersionId version = 0;
    if (dot != std::string::npos && absl::SimpleHexAtoi(item.name.substr(0, dot), &version)) {
      versions[version][item.name] = std::move(item.fd);
    } else {
      Log(Severity::kWarning, "ignoring the inherited descriptor %s", item.name);
    }
  }
  return versions;
}

}  // namespace

std::vector<Inherited::Stored> RestoreNames(
    std::vector<Inherited::Stored> stored, absl::Duration waited, NameStore& store,
    const DeviceSet& devices,
    absl::FunctionRef<RestoreTarget(const std::string& tenant)> target_of) {
  std::vector<Inherited::Stored> waiting;
  std::set<std::pair<std::string, std::string>> seen;
  std::vector<std::shared_ptr<absl::Notification>> pending;
  for (auto& [version, descriptors] : Sort(std::move(stored))) {
    std::vector<std::string> labels;
    for (const auto& [label, fd] : descriptors) labels.push_back(label);
    store.Inherit(version, std::move(labels));

    const absl::StatusOr<v1::StoredName> index = ReadIndex(version, descriptors);
    if (!index.ok()) {
      Log(Severity::kError, "cannot restore the stored entry %x: %s", version,
          index.status().message());
    }
    // A crash in the middle of a replacement leaves both versions.
    const bool sound = index.ok() && seen.emplace(index->tenant(), index->name().name()).second;
    const RestoreTarget target = sound ? target_of(index->tenant()) : RestoreTarget();
    if (!sound || target.revoked) {
      store.Unstore(version);
      Workers().Post([doomed = std::move(descriptors)] {});
      continue;
    }
    if (UsableDevices(devices, *target.tenant).empty() &&
        waited < target.tenant->policy()->max_name_ttl) {
      for (auto& [label, fd] : descriptors) waiting.push_back({label, std::move(fd)});
      continue;
    }
    const auto done = pending.emplace_back(std::make_shared<absl::Notification>());
    target.tenant->workers().Post(
        [&devices, &store, target, done, entry = *index, fds = std::move(descriptors)]() mutable {
          RestoreOrReport(devices, store, target, entry, std::move(fds));
          done->Notify();
        });
  }

  const absl::Time deadline = absl::Now() + kRestoreTimeout;
  for (const auto& done : pending) {
    if (done->WaitForNotificationWithDeadline(deadline)) continue;
    Log(Severity::kWarning, "going on while names are still being restored");
    break;
  }
  return waiting;
}

}  // namespace rdmareg
