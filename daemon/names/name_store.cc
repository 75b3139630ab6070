#include "daemon/names/name_store.h"

#include <sys/mman.h>

#include <cerrno>
#include <utility>

#include "daemon/io/systemd.h"
#include "daemon/names/messages.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

absl::StatusOr<UniqueFd> WriteIndex(const NameVersion& version) {
  v1::StoredName index;
  index.set_format(kStoredNameFormat);
  index.set_tenant(version.tenant().name());
  index.set_origin(version.terms().origin);
  Fill(version.Describe(), *index.mutable_name());
  for (const NamePart* part : version.parts()) {
    index.add_has_shareable(part->shareable() != part->source().fd);
  }
  UniqueFd fd(memfd_create("rdmareg-index", MFD_CLOEXEC));
  if (fd && index.SerializeToFileDescriptor(fd.get())) return fd;
  const int error = errno;
  return SystemError(Reason::kInternal, error, "cannot write its index");
}

}  // namespace

std::string IndexLabel(VersionId version) { return absl::StrFormat("%x.i", version); }

std::string BufferLabel(VersionId version, size_t part) {
  return absl::StrFormat("%x.b%d", version, part);
}

std::string ShareableLabel(VersionId version, size_t part) {
  return absl::StrFormat("%x.s%d", version, part);
}

std::string StateLabel(VersionId version) { return absl::StrFormat("%x.u", version); }

bool NameStore::Store(const NameVersion& version) {
  const VersionId id = version.terms().version;
  {
    absl::MutexLock lock(&mu_);
    if (labels_.contains(id)) return true;
  }
  if (!HasManager()) return false;

  std::vector<Item> items;
  const std::vector<const NamePart*> parts = version.parts();
  for (size_t i = 0; i < parts.size(); ++i) {
    const int buffer = parts[i]->source().fd;
    const int shareable = parts[i]->shareable();
    items.push_back({BufferLabel(id, i), buffer});
    if (shareable != buffer) items.push_back({ShareableLabel(id, i), shareable});
  }
  // Last, so that an index is never without its buffers.
  const absl::StatusOr<UniqueFd> index = WriteIndex(version);
  if (index.ok()) items.push_back({IndexLabel(id), index->get()});
  const absl::Status sent = index.ok() ? Send(id, items) : index.status();
  if (sent.ok()) return true;

  Unstore(id);
  Log(Severity::kWarning, "name %s of tenant %s will not survive a restart: %s",
      version.terms().name, version.tenant().name(), sent.message());
  return false;
}

absl::Status NameStore::Send(VersionId version, const std::vector<Item>& items) {
  {
    absl::MutexLock lock(&mu_);
    if (used_ + items.size() > kCapacity) {
      return Error(Reason::kExhausted, "the store holds %d descriptors, and has room for %d", used_,
                   kCapacity);
    }
    used_ += items.size();
    for (const Item& item : items) labels_[version].push_back(item.label);
  }
  for (const Item& item : items) RETURN_IF_ERROR(StoreWithManager(item.label, item.fd));
  return absl::OkStatus();
}

absl::Status NameStore::StoreStateFile(VersionId version, int fd) {
  const std::string label = StateLabel(version);
  {
    absl::MutexLock lock(&mu_);
    if (!labels_.contains(version)) return absl::OkStatus();
    if (used_ >= kCapacity) {
      return Error(Reason::kExhausted,
                   "the service manager's store has no room for the name's state; remove a name");
    }
    ++used_;
  }
  absl::Status sent = StoreWithManager(label, fd);
  {
    absl::MutexLock lock(&mu_);
    if (const auto entry = labels_.find(version); sent.ok() && entry != labels_.end()) {
      entry->second.insert(entry->second.begin(), label);
      return sent;
    }
    --used_;
  }
  RemoveFromManager(label);  // The version may have left the store meanwhile.
  return sent;
}

void NameStore::Unstore(VersionId version) {
  std::vector<std::string> labels;
  {
    absl::MutexLock lock(&mu_);
    if (auto entry = labels_.extract(version)) labels = std::move(entry.mapped());
    used_ -= labels.size();
  }
  // The index first, so that a crash now leaves nothing that looks like a damaged name.
  for (; !labels.empty(); labels.pop_back()) RemoveFromManager(labels.back());
}

void NameStore::Inherit(VersionId version, std::vector<std::string> labels) {
  std::erase(labels, IndexLabel(version));
  labels.push_back(IndexLabel(version));
  absl::MutexLock lock(&mu_);
  if (labels_.try_emplace(version, labels).second) used_ += labels.size();
}

}  // namespace rdmareg
