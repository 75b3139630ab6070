#include "daemon/session/stored_names.h"

#include "absl/time/clock.h"
#include "daemon/names/restore.h"

namespace rdmareg {

void StoredNames::Restore() {
  waiting_ =
      RestoreNames(std::move(waiting_), absl::Now() - host_.since, store_, host_.devices,
                   [this](const std::string& tenant) {
                     const std::shared_ptr<TenantState> state = host_.tenants.FindOrAdd(tenant);
                     return RestoreTarget{
                         state->tenant, state->names, {state, &state->domains}, state->was_revoked};
                   });
  host_.loop.Post([this] {
    jobs_.AdoptRestored();
    if (waiting_.empty()) return;
    host_.loop.After(std::chrono::seconds(1), [this] { Workers().Post([this] { Restore(); }); });
  });
}

}  // namespace rdmareg
