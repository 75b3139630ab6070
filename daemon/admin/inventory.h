// Who holds what, as the messages of admin.proto. Thread-safe. None of it waits long for a driver,
// and no lock or lease is held while `emit` runs, so that may block.
#ifndef RDMAREG_DAEMON_ADMIN_INVENTORY_H_
#define RDMAREG_DAEMON_ADMIN_INVENTORY_H_

#include "absl/functional/function_ref.h"
#include "daemon/session/host.h"
#include "proto/admin.pb.h"

namespace rdmareg {

template <typename Info>
using Emit = absl::FunctionRef<void(Info)>;

// All but what concerns the configuration.
v1::DaemonStatus DescribeHost(Host& host);
v1::DeviceListing ListDevices(const Host& host);

// Tenants are in the order of their names, and the rest in that of tenant, then id or name.
void ListTenants(Host& host, const v1::Filter& filter, Emit<v1::TenantInfo> emit);
void ListClients(Host& host, const v1::Filter& filter, Emit<v1::ClientInfo> emit);
void ListRegions(Host& host, const v1::Filter& filter, Emit<v1::RegionInfo> emit);
void ListEndpoints(Host& host, const v1::Filter& filter, Emit<v1::EndpointInfo> emit);
void ListNames(Host& host, const v1::Filter& filter, Emit<v1::NameInfo> emit);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_INVENTORY_H_
