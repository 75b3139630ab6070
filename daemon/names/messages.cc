#include "daemon/names/messages.h"

#include "base/printable.h"
#include "daemon/support/error.h"
#include "proto/name_rules.h"

namespace rdmareg {

void Fill(const NameInfo& info, v1::Name& message) {
  message.set_name(info.terms.name);
  message.set_version(info.terms.version);
  message.set_metadata(info.contents.metadata);
  message.set_ttl_ms(absl::ToInt64Milliseconds(info.terms.ttl));
  message.set_access(info.terms.access);
  message.set_relaxed_ordering(info.terms.relaxed);
  for (const std::string& device : info.devices) message.add_devices(device);
  for (const PartTerms& part : info.parts) {
    v1::NamePart& added = *message.add_parts();
    added.set_length(part.length);
    added.set_gpu(part.gpu);
    added.set_pci_address(part.pci_address);
    added.set_allocation_bytes(part.allocation_bytes);
    added.set_offset(part.offset);
    added.set_ipc_handle(part.ipc_handle);
    added.set_ipc_offset(part.ipc_offset);
  }
  message.set_age_ms(absl::ToInt64Milliseconds(AgeOf(info.terms.version)));
  message.set_leases(info.holds);
  message.set_expires_in_ms(absl::ToInt64Milliseconds(info.expires_in));
  message.set_stored(info.stored);
  for (const uint64_t id : info.endpoints) message.add_endpoints(id);
  message.set_revision(info.contents.revision);
  message.set_state(static_cast<v1::Name::State>(info.condition));
  message.set_held(info.held_by_lock);
}

absl::Status CheckName(const std::string& name) {
  const std::string fault = proto::FaultOfName(name);
  return fault.empty() ? absl::OkStatus() : MakeError(Reason::kInvalid, fault);
}

absl::Status CheckMetadata(const std::string& metadata) {
  const std::string fault = proto::FaultOfMetadata(metadata.size());
  return fault.empty() ? absl::OkStatus() : MakeError(Reason::kInvalid, fault);
}

absl::Status CheckRevision(uint64_t revision) {
  if (revision <= proto::kMaxRevision) return absl::OkStatus();
  return Error(Reason::kInvalid, "version %d is too high; give the source's own", revision);
}

absl::StatusOr<PartTerms> ReadPart(const v1::NamePart& message) {
  constexpr size_t kMaxFieldBytes = 64;
  for (const std::string* field : {&message.gpu(), &message.pci_address(), &message.ipc_handle()}) {
    if (field->size() <= kMaxFieldBytes) continue;
    return Error(Reason::kInvalid,
                 "a UUID, PCI address or IPC handle has %d bytes; the limit is %d", field->size(),
                 kMaxFieldBytes);
  }
  PartTerms terms{.length = message.length(),
                  .gpu = Printable(message.gpu()),
                  .pci_address = Printable(message.pci_address()),
                  .allocation_bytes = message.allocation_bytes(),
                  .offset = message.offset(),
                  .ipc_handle = message.ipc_handle(),
                  .ipc_offset = message.ipc_offset()};
  if (terms.length == 0) return Error(Reason::kRange, "the length is 0; ask for at least a byte");
  if (terms.host() && terms.ipc()) {
    return Error(Reason::kInvalid, "an IPC handle needs the UUID of its GPU");
  }
  if (terms.vmm() && terms.allocation_bytes < terms.length) {
    return Error(Reason::kRange, "%d bytes do not fit in an allocation of %d", terms.length,
                 terms.allocation_bytes);
  }
  return terms;
}

}  // namespace rdmareg
