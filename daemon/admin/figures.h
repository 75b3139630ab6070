// What says how fast jobs are, and why. Thread-safe. These ask the NICs' drivers, so they may
// block.
#ifndef RDMAREG_DAEMON_ADMIN_FIGURES_H_
#define RDMAREG_DAEMON_ADMIN_FIGURES_H_

#include <string>

#include "daemon/admin/inventory.h"

namespace rdmareg {

// With a `tenant`, these leave out the others and the NICs that it may not use. A NIC whose driver
// hangs or has failed is left out too.
void ListPorts(Host& host, const std::string& tenant, Emit<v1::PortInfo> emit);
v1::Figures GetFigures(Host& host, const std::string& tenant);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_FIGURES_H_
