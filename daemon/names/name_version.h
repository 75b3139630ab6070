#ifndef RDMAREG_DAEMON_NAMES_NAME_VERSION_H_
#define RDMAREG_DAEMON_NAMES_NAME_VERSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/names/name_part.h"
#include "daemon/names/state_file.h"

namespace rdmareg {

using VersionId = uint64_t;

// The time in microseconds, made unique on the host. A later daemon therefore does not repeat one,
// and a client that reconnects cannot take another buffer for its own.
VersionId NewVersionId();
absl::Duration AgeOf(VersionId version);

struct NameTerms {
  std::string name;
  VersionId version = 0;
  // These two hold until the first update. A revision of 0 means the version.
  uint64_t revision = 0;
  std::string metadata;
  absl::Duration ttl;  // It may be infinite.
  Access access = 0;
  bool relaxed = false;
  std::string origin;  // The socket directory of its creator.
  bool ipc = false;    // It ends with its creator's lease.
};

// A limit of a century or more is none. The clock holds only 292 years.
inline absl::Duration TimeLimit(absl::Duration asked) {
  return asked < absl::Hours(24 * 365 * 100) ? asked : absl::InfiniteDuration();
}

// The values of Name.State and EndUpdateRequest.Outcome in names.proto.
enum class NameCondition : uint8_t { kWhole, kUpdating, kIncomplete };
enum class UpdateOutcome : uint8_t { kAbandoned, kUnchanged, kFinished };

struct UpdateEnd {
  uint64_t update = 0;
  UpdateOutcome outcome{};
  uint64_t revision = 0;  // 0 means a new one.
  std::optional<std::string> metadata;
};

// A snapshot, which holds nothing.
struct NameInfo {
  NameTerms terms;
  std::vector<PartTerms> parts;
  std::vector<std::string> devices;
  Contents contents;
  NameCondition condition{};
  // The table fills in the rest.
  bool committed = false;
  bool stored = false;
  uint64_t holds = 0;
  bool held_by_lock = false;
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
  NameInfo Describe() const ABSL_LOCKS_EXCLUDED(mu_);
  uint64_t revision() const ABSL_LOCKS_EXCLUDED(mu_);
  NameCondition condition() const ABSL_LOCKS_EXCLUDED(mu_);
  // The error for whoever would read it while it is incomplete.
  absl::Status Incomplete() const;

  // Registers the part and returns its index. Fails once the version is sealed. May block.
  absl::StatusOr<uint32_t> Add(std::unique_ptr<NamePart> part) ABSL_LOCKS_EXCLUDED(mu_);
  void Seal() ABSL_LOCKS_EXCLUDED(mu_);

  // The state file is made when a client first needs it, and then lasts as long as the version.
  // Nobody gets it unless `store` has succeeded. All but the first of these may block.
  const StateFile* state_file() const ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<const StateFile*> MakeStateFile(absl::FunctionRef<absl::Status(int fd)> store)
      ABSL_LOCKS_EXCLUDED(writing_, mu_);
  absl::Status RestoreStateFile(StateFile file) ABSL_LOCKS_EXCLUDED(mu_);

  // The lock in the state file keeps writers apart, and these only record what one does. They may
  // block. Begin returns the update's id, and End the revision.
  absl::StatusOr<uint64_t> BeginUpdate(uint64_t client, bool rewrite)
      ABSL_LOCKS_EXCLUDED(writing_, mu_);
  absl::StatusOr<uint64_t> EndUpdate(const UpdateEnd& end) ABSL_LOCKS_EXCLUDED(writing_, mu_);
  // For a client whose operations have ended. Returns whether it was updating.
  bool ForgetUpdater(uint64_t client) ABSL_LOCKS_EXCLUDED(mu_);

  // A lease on bytes that tell a peer whether the name still stands for this version: see
  // ExportNameResponse. The first call registers them, and may block.
  absl::StatusOr<std::shared_ptr<const Lease>> Stamp(uint64_t epoch) ABSL_LOCKS_EXCLUDED(mu_);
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
  void RefreshStamp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<RegionCache> regions_;
  const NameTerms terms_;
  const std::function<void(const std::string&)> on_revoked_;

  // Held while the state file is made or written, so only the tenant's workers take it.
  absl::Mutex writing_ ABSL_ACQUIRED_BEFORE(mu_);
  // What an update that changes nothing goes back to. After a restart that is not known.
  bool whole_before_update_ ABSL_GUARDED_BY(writing_) = false;

  mutable absl::Mutex mu_;
  Domains domains_ ABSL_GUARDED_BY(mu_);
  std::vector<std::unique_ptr<NamePart>> parts_ ABSL_GUARDED_BY(mu_);
  Contents contents_ ABSL_GUARDED_BY(mu_);
  uint64_t updater_ ABSL_GUARDED_BY(mu_) = 0;  // The client, until it ends or the update does.
  std::optional<StateFile> state_file_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<StampPage> stamp_ ABSL_GUARDED_BY(mu_);
  // The stamp before it, which stays zero, so that its readers are told and do not lose their key.
  std::unique_ptr<StampPage> spent_stamp_ ABSL_GUARDED_BY(mu_);
  bool sealed_ ABSL_GUARDED_BY(mu_) = false;
  bool stamp_invalid_ ABSL_GUARDED_BY(mu_) = false;
  std::string why_revoked_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_NAME_VERSION_H_
