// How names pass from one daemon to the next.
#ifndef RDMAREG_DAEMON_SERVICE_NAMES_RESTORE_H_
#define RDMAREG_DAEMON_SERVICE_NAMES_RESTORE_H_

#include <vector>

#include "daemon/service/host.h"
#include "daemon/service/names/keeper.h"
#include "daemon/service/systemd.h"

namespace rdmareg {

// Registers and commits the stored names again, each tenant's on its workers, and waits up to a
// minute for that. One that cannot be restored is logged and leaves the store.
void RestoreNames(Host& host, ServiceKeeper& keeper, std::vector<Inherited::Stored> stored);

// Has the workers let go of all names. They stay in the store.
void CloseNames(Host& host);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_NAMES_RESTORE_H_
