// Ends things by force. Each function returns when the NIC can no longer reach them, or says why it
// still might. They block, and do not depend on the tenant's workers, which may all be stuck.
#ifndef RDMAREG_DAEMON_SERVICE_REVOKE_H_
#define RDMAREG_DAEMON_SERVICE_REVOKE_H_

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "daemon/service/client.h"
#include "daemon/service/host.h"

namespace rdmareg {

// Disconnects the client and ends its regions, for all who share them.
absl::Status RevokeClient(Client& client, absl::Time deadline);

// Disconnects all of the tenant's clients and ends all of its regions. It may connect again, unless
// it is draining.
absl::Status RevokeTenant(Host& host, TenantState& state, absl::Time deadline);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_REVOKE_H_
