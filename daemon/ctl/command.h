// How subcommands declare themselves. CLI11 does the parsing, and is compiled in one file only.
#ifndef RDMAREG_DAEMON_CTL_COMMAND_H_
#define RDMAREG_DAEMON_CTL_COMMAND_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "daemon/ctl/command.h"
#include "proto/frames.h"

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's.
class App;
}

namespace rdmareg::ctl {

// The options that every subcommand takes.
struct Context {
  std::string runtime_dir = proto::kDefaultRuntimeDirectory;
  bool json = false;
  absl::Duration timeout = absl::Seconds(60);  // For each call to the daemon.
  bool timeout_given = false;
};

// A failure is printed, and makes the exit status 1.
using Action = std::function<absl::Status(const Context&)>;

// A handle on the program or one of its subcommands. Parsing stores into the variables that were
// named, so they must outlive it: let the action own them.
class Command {
 public:
  // `chosen` receives the action of the subcommand that is used.
  Command(CLI::App& app, Action& chosen) : app_(&app), chosen_(&chosen) {}

  // A subcommand that only holds others, one of which must be used.
  Command Group(const std::string& name, const std::string& help);
  Command Add(const std::string& name, const std::string& help, Action action);

  Command& Flag(const std::string& name, bool& value, const std::string& help);
  // "--name" is an option, and "NAME" a required argument. T is std::string, a vector of them,
  // uint32_t, uint64_t or absl::Duration.
  template <typename T>
  Command& Option(const std::string& name, T& value, const std::string& help);

 private:
  CLI::App* app_;
  Action* chosen_;
};

// Runs the subcommand that the arguments name, among those that `declare` adds. Returns the exit
// status: 0, 1 for a failure, or 2 for wrong usage.
int RunCommandLine(int argc, char** argv, const std::function<void(Command)>& declare);

// The subcommands, by the file that holds them.
void AddStatus(Command root);    // status, devices
void AddListings(Command root);  // tenants, clients, regions, endpoints
void AddNames(Command root);     // names, remove
void AddTop(Command root);
void AddExplain(Command root);
void AddPolicy(Command root);
void AddDoctor(Command root);
void AddTopo(Command root);
void AddSelftest(Command root);
void AddActions(Command root);  // revoke, drain, undrain, reload

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_COMMAND_H_
