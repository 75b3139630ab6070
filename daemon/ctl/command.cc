#include "daemon/ctl/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <type_traits>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/printable.h"
#include "base/version.h"
#include "daemon/ctl/output.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"

namespace rdmareg::ctl {
namespace {

void Assign(const std::string& name, const std::string& text, absl::Duration& value) {
  const absl::StatusOr<absl::Duration> parsed = ParseDuration(text);
  if (!parsed.ok()) throw CLI::ValidationError(name, std::string(parsed.status().message()));
  if (*parsed == absl::ZeroDuration()) throw CLI::ValidationError(name, "expected more than 0");
  value = *parsed;
}

// CLI11 would read "010" as octal, and "-1" as a large number.
template <typename Integer>
void Assign(const std::string& name, const std::string& text, Integer& value) {
  if (!absl::SimpleAtoi(text, &value)) {
    throw CLI::ValidationError(name, "expected a whole number, not " + Printable(text));
  }
}

int Fail(const absl::Status& failure, bool json, int status) {
  if (json) PrintJsonFailure(failure);
  absl::FPrintF(stderr, "rdmaregctl: %s\n", Printable(std::string(failure.message())));
  return status;
}

}  // namespace

Command Command::Group(const std::string& name, const std::string& help) {
  return {*app_->add_subcommand(name, help)->require_subcommand(1), *chosen_};
}

Command Command::Add(const std::string& name, const std::string& help, Action action) {
  CLI::App& app = *app_->add_subcommand(name, help);
  app.callback([chosen = chosen_, action = std::move(action)] { *chosen = action; });
  return {app, *chosen_};
}

Command& Command::Flag(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag_callback(
      name, [&value] { value = true; }, help);
  return *this;
}

template <typename T>
Command& Command::Option(const std::string& name, T& value, const std::string& help) {
  CLI::Option* option = nullptr;
  if constexpr (std::is_integral_v<T> || std::is_same_v<T, absl::Duration>) {
    option = app_->add_option_function<std::string>(
        name, [name, &value](const std::string& text) { Assign(name, text, value); }, help);
    option->type_name(std::is_integral_v<T> ? "NUMBER" : "DURATION");
  } else {
    option = app_->add_option(name, value, help);
  }
  option->required(!name.starts_with('-'));
  return *this;
}

template Command& Command::Option(const std::string&, std::string&, const std::string&);
template Command& Command::Option(const std::string&, std::vector<std::string>&,
                                  const std::string&);
template Command& Command::Option(const std::string&, uint32_t&, const std::string&);
template Command& Command::Option(const std::string&, uint64_t&, const std::string&);
template Command& Command::Option(const std::string&, absl::Duration&, const std::string&);

int RunCommandLine(int argc, char** argv, const std::function<void(Command)>& declare) {
  CLI::App app("Shows and controls the RDMA registrations that rdmaregd holds.", "rdmaregctl");
  app.set_version_flag("--version", "rdmaregctl " RDMAREG_RELEASE);
  app.footer("Every subcommand takes --runtime-dir, --json and --timeout.");
  app.fallthrough()->require_subcommand(0, 1);

  Context context;
  Action action;
  Command root(app, action);
  root.Option("--runtime-dir", context.runtime_dir,
              "The daemon's directory [" + context.runtime_dir + "]")
      .Flag("--json", context.json, "Print JSON instead of tables")
      .Option("--timeout", context.timeout, "How long to wait for the daemon [60s]");
  declare(root);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const bool json = std::count(argv + 1, argv + argc, std::string_view("--json")) > 0;
    return Fail(Error(Reason::kInvalid, "%s; see --help", error.what()), json, 2);
  }
  if (!action) {
    if (context.json)
      PrintJsonFailure(Error(Reason::kInvalid, "expected a subcommand; see --help"));
    absl::FPrintF(stderr, "%s", app.help());
    return 2;
  }

  context.timeout_given = app.count("--timeout") > 0;
  const absl::Status result = action(context);
  const bool written = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
  if (!result.ok()) return Fail(result, context.json, 1);
  return written ? 0
                 : Fail(Error(Reason::kUnavailable, "cannot write to standard output"), false, 1);
}

}  // namespace rdmareg::ctl
