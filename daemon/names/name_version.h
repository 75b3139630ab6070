#ifndef RDMAREG_DAEMON_NAMES_NAME_VERSION_H_
#define RDMAREG_DAEMON_NAMES_NAME_VERSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/names/name_part.h"

namespace rdmareg {

using VersionId = uint64_t;

// The time in microseconds, made unique on the host. A later daemon therefore does not repeat one,
// and a client that reconnects cannot take another buffer for its own.
VersionId NewVersionId();
absl::Duration AgeOf(VersionId version);

struct NameTerms {
  std::string name;
  VersionId version = 0;
  std::string metadata;
  absl::Duration ttl;
  Access access = 0;
  bool relaxed = false;
  std::string origin;  // The socket directory of its creator.
  bool ipc = false;    // It ends with its creator's lease.
};

// A snapshot, which holds nothing.
struct NameInfo {
  NameTerms terms;
  std::vector<PartTerms> parts;
  std::vector<std::string> devices;
  // The table fills in the rest.
  bool committed = false;
  bool stored = false;
  uint64_t holds = 0;
  absl::Duration expires_in;  // If it has no holds.
  std::vector<uint64_t> endpoints;
};

// One version of a name: its parts, all in the same domains. Thread-safe. Destruction deregisters
// them, and may block. Create it with make_shared.
class NameVersion : public LeaseHolder, public std::enable_shared_from_this<NameVersion> {
 public:
  using Domains = std::vector<std::shared_ptr<Domain>>;

  // `on_revoked` is called, and may block, when one of its regions is revoked.
  NameVersion(std::shared_ptr<RegionCache> regions, NameTerms terms, Domains domains,
              std::function<void(const std::string& why)> on_revoked);
  ~NameVersion() override;

  const NameTerms& terms() const { return terms_; }
  // Without those whose NICs have been lost, unless that is all of them.
  Domains domains() const ABSL_LOCKS_EXCLUDED(mu_);
  Tenant& tenant() const { return regions_->tenant(); }
  // They last as long as the version.
  std::vector<const NamePart*> parts() const ABSL_LOCKS_EXCLUDED(mu_);
  NameInfo Describe() const;

  // Registers the part and returns its index. Fails once the version is sealed. May block.
  absl::StatusOr<uint32_t> Add(std::unique_ptr<NamePart> part) ABSL_LOCKS_EXCLUDED(mu_);
  void Seal() ABSL_LOCKS_EXCLUDED(mu_);

  // A lease on bytes that tell a peer whether the name still stands for this version: see
  // ExportNameResponse. The first call registers them, and may block.
  absl::StatusOr<const Lease*> Stamp(uint64_t epoch) ABSL_LOCKS_EXCLUDED(mu_);
  void InvalidateStamp() ABSL_LOCKS_EXCLUDED(mu_);

  // Ends every lease on the parts. May block.
  void RevokeParts(const std::string& why);

  void NoteRevoked(const Lease& lease, const Revocation& cause) override ABSL_LOCKS_EXCLUDED(mu_);
  void EndRevokedOperations() override ABSL_LOCKS_EXCLUDED(mu_);
  bool SurvivesDeviceLoss() const override { return true; }
  void NotePlacementLost(const Lease& lease, const Region& region, const Revocation& cause) override
      ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct StampPage;

  LeaseOwner AsOwner() { return {weak_from_this(), 0, terms_.name}; }
  absl::StatusOr<std::unique_ptr<StampPage>> MakeStamp(uint64_t epoch);

  const std::shared_ptr<RegionCache> regions_;
  const NameTerms terms_;
  const std::function<void(const std::string&)> on_revoked_;

  mutable absl::Mutex mu_;
  Domains domains_ ABSL_GUARDED_BY(mu_);
  std::vector<std::unique_ptr<NamePart>> parts_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<StampPage> stamp_ ABSL_GUARDED_BY(mu_);
  bool sealed_ ABSL_GUARDED_BY(mu_) = false;
  bool stamp_invalid_ ABSL_GUARDED_BY(mu_) = false;
  std::string why_revoked_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_NAME_VERSION_H_
