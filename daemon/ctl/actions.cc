// rdmaregctl revoke, drain, undrain and reload.
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/printable.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/support/error.h"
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

absl::Status AwaitLastClient(const Context& context, absl::Duration patience) {
  const absl::Time deadline = absl::Now() + patience;
  for (uint64_t told = 0;; absl::SleepFor(absl::Milliseconds(200))) {
    ASSIGN_OR_RETURN(const auto status,
                     Call<v1::DaemonStatus>(context, "GetStatus", v1::GetStatusRequest()));
    if (!status.draining()) return Error(Reason::kInvalid, "somebody has undrained the host");
    if (status.clients() == 0) return absl::OkStatus();
    if (absl::Now() > deadline) {
      return Error(Reason::kTimeout,
                   "the host still has %s, and stays drained; see `rdmaregctl clients`, or run "
                   "`rdmaregctl undrain host`",
                   Count(status.clients(), "client"));
    }
    if (std::exchange(told, status.clients()) != status.clients()) {
      absl::FPrintF(stderr, "Waiting for %s to leave.\n", Count(told, "client"));
    }
  }
}

void AddHostDrain(Command drain, Command undrain) {
  const auto set = [](const Context& context, bool undo) {
    v1::DrainRequest request;
    request.set_host(true);
    request.set_undo(undo);
    return Call<v1::DrainResponse>(context, "Drain", request);
  };
  const auto patience = std::make_shared<absl::Duration>(absl::InfiniteDuration());
  const auto run = [=](const Context& context) {
    RETURN_IF_ERROR(set(context, false).status());
    RETURN_IF_ERROR(AwaitLastClient(context, *patience));
    // Asked again, for what named buffers still hold.
    return Show(context, set(context, false), [](const auto&) {
      return "No client is left. The host takes none until `rdmaregctl undrain host`, even after a "
             "restart.\n";
    });
  };
  drain.Add("host", "Refuse new clients, and wait for the last one to leave", run)
      .Option("--wait", *patience, "Fail if any is left after this long [no limit]");
  undrain.Add("host", "Take new clients again", [=](const Context& context) {
    return Show(context, set(context, true),
                [](const auto&) { return "The host takes new clients again.\n"; });
  });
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

  const Command drain =
      root.Group("drain", "Refuse new work on a device, of a tenant or on the host");
  const Command undrain = root.Group("undrain", "Take new work again");
  AddDrain(drain, false);
  AddDrain(undrain, true);
  AddHostDrain(drain, undrain);

  root.Add("reload", "Read the configuration file again", [](const Context& context) {
    return Show(context, Call<v1::ReloadResponse>(context, "Reload", v1::ReloadRequest()),
                RenderReload);
  });
}

}  // namespace rdmareg::ctl
