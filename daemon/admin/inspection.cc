#include "daemon/admin/inspection.h"

#include <algorithm>
#include <utility>

#include "daemon/admin/figures.h"
#include "daemon/admin/policy_report.h"
#include "daemon/support/units.h"
#include "proto/registry.pb.h"

namespace rdmareg {
namespace {

// An answer stays in memory until it is read, and a tenant may leave many unread.
constexpr size_t kMaxTenantAnswer = 1 << 20;

// Not through a tenant's directory, since a container may choose its own groups.
bool IsReader(const Client& client) {
  const std::shared_ptr<const Policy> policy = client.host().tenants.policy();
  const std::vector<gid_t>& gids = client.peer().gids;
  return client.directory().empty() &&
         std::ranges::find_first_of(gids, policy->reader_gids) != gids.end();
}

absl::Status ForTheOperator(const std::string& method) {
  return Error(Reason::kUnsupported, "%.64s is for the operator; call it on admin.sock", method);
}

template <typename Listing, typename Info>
std::string Gather(Host& host, const v1::Filter& filter,
                   void (*list)(Host&, const v1::Filter&, Emit<Info>), Info* (Listing::*add)()) {
  Listing listing;
  list(host, filter, [&](Info info) { *(listing.*add)() = std::move(info); });
  return listing.SerializeAsString();
}

absl::StatusOr<std::string> Answer(Host& host, const std::string& method, const v1::Filter& filter,
                                   bool reader) {
  if (method == "GetFigures") return GetFigures(host, filter.tenant()).SerializeAsString();
  if (method == "ListTenants") {
    return Gather(host, filter, ListTenants, &v1::TenantListing::add_tenants);
  }
  if (method == "ListClients") {
    return Gather(host, filter, ListClients, &v1::ClientListing::add_clients);
  }
  if (method == "ListRegions") {
    return Gather(host, filter, ListRegions, &v1::RegionListing::add_regions);
  }
  if (method == "ListEndpoints") {
    return Gather(host, filter, ListEndpoints, &v1::EndpointListing::add_endpoints);
  }
  if (method == "ListNames") return Gather(host, filter, ListNames, &v1::NameListing::add_names);
  if (reader && method == "GetStatus") {
    v1::DaemonStatus status = DescribeHost(host);
    status.set_partial(true);
    return status.SerializeAsString();
  }
  if (reader && method == "ListDevices") return ListDevices(host).SerializeAsString();
  return ForTheOperator(method);
}

absl::StatusOr<std::string> AnswerPolicy(Host& host, const std::string& request) {
  v1::PolicyRequest question;
  if (!question.ParseFromString(request)) {
    return Error(Reason::kInvalid, "the request is not a valid rdmareg.v1.PolicyRequest");
  }
  ASSIGN_OR_RETURN(v1::PolicyReport report, ReportPolicy(host, question));
  report.set_partial(true);
  return report.SerializeAsString();
}

absl::Status Inspect(Client& client, const v1::InspectRequest& request,
                     v1::InspectResponse& response) {
  const bool reader = IsReader(client);
  if (request.method() == "GetPolicy") {
    if (!reader) return ForTheOperator(request.method());
    ASSIGN_OR_RETURN(*response.mutable_response(), AnswerPolicy(client.host(), request.request()));
    return absl::OkStatus();
  }
  v1::Filter filter;
  if (!filter.ParseFromString(request.request())) {
    return Error(Reason::kInvalid, "the request is not a valid rdmareg.v1.Filter");
  }
  if (const std::string& own = client.tenant().name(); !reader) {
    if (!filter.tenant().empty() && filter.tenant() != own) {
      return Error(Reason::kDenied, "you may see only your own tenant, %s; try again with sudo",
                   own);
    }
    filter.set_tenant(own);
  }
  ASSIGN_OR_RETURN(*response.mutable_response(),
                   Answer(client.host(), request.method(), filter, reader));
  if (reader || response.response().size() <= kMaxTenantAnswer) return absl::OkStatus();
  return Error(Reason::kRange, "the listing is over %s; narrow it with a filter, or use sudo",
               FormatSize(kMaxTenantAnswer));
}

}  // namespace

void AddInspection(Router& router) { router.Add("Registry.Inspect", Inspect); }

}  // namespace rdmareg
