// rdmaregctl revoke, drain, undrain and reload.
#include <memory>

#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

// Adds "NOUN ARGUMENT" below `group`.
template <typename T, typename Run>
void AddTarget(Command group, const char* noun, const char* argument, const std::string& help,
               Run run) {
  const auto target = std::make_shared<T>();
  group.Add(noun, help, [=](const Context& context) { return run(context, *target); })
      .Option(argument, *target, absl::StrFormat("As `rdmaregctl %ss` shows it", noun));
}

template <typename T, typename Set>
void AddRevoke(Command group, const char* noun, const char* argument, const char* help, Set set) {
  AddTarget<T>(group, noun, argument, help, [set](const Context& context, const T& target) {
    v1::RevokeRequest request;
    set(request, target);
    return Show(context, Call<v1::RevokeResponse>(context, "Revoke", request),
                [](const auto& ended) {
                  return absl::StrFormat("Revoked %s and disconnected %s.\n",
                                         Count(ended.regions(), "region"),
                                         Count(ended.clients(), "client"));
                });
  });
}

void AddDrain(Command group, bool undo) {
  for (const std::string_view noun : {"device", "tenant"}) {
    const auto run = [noun, undo](const Context& context, const std::string& name) {
      v1::DrainRequest request;
      noun == "device" ? request.set_device(name) : request.set_tenant(name);
      request.set_undo(undo);
      return Show(context, Call<v1::DrainResponse>(context, "Drain", request),
                  [&](const auto& left) {
                    return absl::StrFormat("The %s %s takes %s, and has %s and %s.\n", noun,
                                           Printable(name), undo ? "new work again" : "no new work",
                                           Count(left.regions(), "region"),
                                           Count(left.endpoints(), "endpoint"));
                  });
    };
    AddTarget<std::string>(group, noun.data(), "NAME", absl::StrFormat("One %s", noun), run);
  }
}

std::string RenderReload(const v1::ReloadResponse& reloaded) {
  std::string text = reloaded.config_file().empty()
                         ? "There is no configuration file; the built-in defaults stay.\n"
                         : absl::StrFormat("Reloaded %s.\n", Printable(reloaded.config_file()));
  for (const std::string& warning : reloaded.warnings()) {
    absl::StrAppendFormat(&text, "Warning: %s\n", Printable(warning));
  }
  return text;
}

}  // namespace

void AddActions(Command root) {
  const Command revoke = root.Group("revoke", "End regions, and wait until the NIC has let go");
  AddRevoke<uint64_t>(revoke, "region", "ID", "End a region, for all who share it",
                      [](v1::RevokeRequest& request, uint64_t id) { request.set_region(id); });
  AddRevoke<uint64_t>(revoke, "client", "ID",
                      "Disconnect a client and end its regions, for all who share them",
                      [](v1::RevokeRequest& request, uint64_t id) { request.set_client(id); });
  AddRevoke<std::string>(
      revoke, "tenant", "NAME", "Disconnect a tenant's clients and end all its regions",
      [](v1::RevokeRequest& request, const std::string& name) { request.set_tenant(name); });

  AddDrain(root.Group("drain", "Refuse new work on a device or of a tenant"), false);
  AddDrain(root.Group("undrain", "Take new work again"), true);

  root.Add("reload", "Read the configuration file again", [](const Context& context) {
    return Show(context, Call<v1::ReloadResponse>(context, "Reload", v1::ReloadRequest()),
                RenderReload);
  });
}

}  // namespace rdmareg::ctl
