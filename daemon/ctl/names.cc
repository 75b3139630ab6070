// rdmaregctl names and remove.
#include <memory>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/table.h"
#include "daemon/support/units.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

std::string Places(const v1::NameInfo& name) {
  std::set<std::string> places;
  for (const v1::NameInfo::Part& part : name.parts()) {
    places.insert(part.gpu().empty() ? part.kind() : part.gpu());
  }
  return absl::StrJoin(places, ",");
}

std::string Expiry(const v1::NameInfo& name) {
  if (name.expires_in_seconds() == INT64_MAX) return "never";
  const bool running = name.state() == "idle" || name.expires_in_seconds() != 0;
  return running ? FormatAge(name.expires_in_seconds()) : "";
}

std::string Render(const v1::NameListing& listing) {
  Table table({"TENANT", "NAME", "STATE", ">SIZE", ">LEASES", ">ENDPOINTS", ">AGE", ">EXPIRES",
               "STORED", "MEMORY"});
  for (const v1::NameInfo& name : listing.names()) {
    table.Add(name.tenant(), name.name(), name.state(), FormatSize(name.bytes()), name.leases(),
              name.endpoints_size(), FormatAge(name.age_seconds()), Expiry(name),
              name.stored() ? "yes" : "no", Places(name));
  }
  return table.ToString();
}

}  // namespace

void AddNames(Command root) {
  const auto filter = std::make_shared<v1::Filter>();
  root.Add("names", "List named buffers",
           [filter](const Context& context) {
             return Show(context, Call<v1::NameListing>(context, "ListNames", *filter), Render);
           })
      .Option("--tenant", *filter->mutable_tenant(), "Only this tenant")
      .Option("--device", *filter->mutable_device(), "Only those with keys on this device")
      .Option("--name", *filter->mutable_label(), "Only those whose name contains this text");

  const auto request = std::make_shared<v1::RemoveRequest>();
  const auto render = [request](const v1::RemoveResponse& removed) {
    return absl::StrFormat("Removed %s.%s\n", Printable(request->name()),
                           removed.leases() == 0 ? ""
                                                 : " Its memory stays until clients release " +
                                                       Count(removed.leases(), "lease") + ".");
  };
  root.Add("remove", "Remove a named buffer; clients that hold it keep it until they let go",
           [request, render](const Context& context) {
             return Show(context, Call<v1::RemoveResponse>(context, "Remove", *request), render);
           })
      .Option("TENANT", *request->mutable_tenant(), "As `rdmaregctl names` shows it")
      .Option("NAME", *request->mutable_name(), "Its name");
}

}  // namespace rdmareg::ctl
