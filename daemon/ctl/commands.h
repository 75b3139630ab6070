// The subcommands of rdmaregctl, by the file that holds them.
#ifndef RDMAREG_DAEMON_CTL_COMMANDS_H_
#define RDMAREG_DAEMON_CTL_COMMANDS_H_

#include "daemon/ctl/command.h"

namespace rdmareg::ctl {

void AddStatus(Command root);    // status, devices
void AddListings(Command root);  // tenants, clients, regions, endpoints
void AddNames(Command root);     // names, remove
void AddTop(Command root);
void AddDoctor(Command root);
void AddTopo(Command root);
void AddSelftest(Command root);
void AddActions(Command root);  // revoke, drain, undrain, reload

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_COMMANDS_H_
