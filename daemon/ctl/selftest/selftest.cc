// rdmaregctl selftest.
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "absl/strings/numbers.h"
#include "base/printable.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/selftest/roles.h"
#include "daemon/ctl/table.h"
#include "daemon/support/units.h"

namespace rdmareg::ctl {
namespace {

using Json = nlohmann::ordered_json;

struct Arguments {
  SelftestOptions options;
  std::string size = "1MiB";
  std::string gpu;
  std::string report;
  bool listen = false;
  std::string bind;
  std::string connect;
  uint32_t port = 18516;
};

Json ToJson(const Trial& trial) {
  Json object = {{"ok", trial.passed()}, {"initiator", trial.initiator}, {"target", trial.target}};
  for (const Step& step : trial.steps) {
    object["steps"].push_back({{"name", step.name},
                               {"reason", ReasonName(ReasonOf(step.status))},
                               {"message", std::string(step.status.message())},
                               {"seconds", absl::ToDoubleSeconds(step.time)}});
  }
  for (const Speed& speed : trial.speeds) {
    object[speed.operation] = {{"bytes_per_second", speed.bytes_per_second},
                               {"median_latency_us", absl::ToDoubleMicroseconds(speed.median)},
                               {"p99_latency_us", absl::ToDoubleMicroseconds(speed.p99)}};
  }
  for (const auto& [name, value] : trial.figures) object[name] = value;
  if (!trial.omitted.empty()) object["omitted"] = trial.omitted;
  return object;
}

Json ToJson(const SelftestReport& report, const SelftestOptions& options) {
  Json object = {{"ok", report.Verdict().ok()},
                 {"bytes", options.size},
                 {"initiator", report.initiator},
                 {"target", report.target},
                 {"skipped", report.skipped}};
  for (const Trial& trial : report.trials) object["trials"].push_back(ToJson(trial));
  return object;
}

// The two sides' facts, side by side.
std::string Render(const char* title, Note initiator, Note target) {
  Note keys = initiator;
  keys.insert(target.begin(), target.end());
  Table table({title, "INITIATOR", "TARGET"});
  for (const auto& [key, unused] : keys) table.Add(key, initiator[key], target[key]);
  return table.ToString();
}

std::string Render(const Trial& trial, uint64_t size) {
  Table steps({"STEP", ">TIME", "RESULT"});
  for (const Step& step : trial.steps) {
    steps.Add(step.name, absl::StrFormat("%.1f ms", absl::ToDoubleMilliseconds(step.time)),
              step.status.ok()
                  ? "ok"
                  : absl::StrFormat("FAILED (%s): %s", ReasonName(ReasonOf(step.status)),
                                    step.status.message()));
  }
  const auto micros = [](absl::Duration time) {
    return absl::StrFormat("%.1f us", absl::ToDoubleMicroseconds(time));
  };
  Table speeds({"SPEED", ">AT " + FormatSize(size), ">MEDIAN AT 8 B", ">P99"});
  for (const Speed& speed : trial.speeds) {
    speeds.Add(speed.operation, absl::StrFormat("%.3f Gbit/s", speed.bytes_per_second * 8e-9),
               micros(speed.median), micros(speed.p99));
  }
  std::string rest;
  for (const auto& [name, value] : trial.figures)
    absl::StrAppendFormat(&rest, "%s: %.10g\n", name, value);
  for (const auto& [what, why] : trial.omitted)
    absl::StrAppend(&rest, what, " was not measured: ", Printable(why), "\n");
  return absl::StrCat("\n", Render("NIC", trial.initiator, trial.target), "\n", steps.ToString(),
                      trial.speeds.empty() ? "" : "\n" + speeds.ToString(), rest);
}

std::string Render(const SelftestReport& report, const SelftestOptions& options) {
  std::string text = Render("HOST", report.initiator, report.target);
  bool soft = false;
  for (const Trial& trial : report.trials) {
    text += Render(trial, options.size);
    soft |= trial.initiator.contains("provider") && trial.initiator.at("provider") == "soft";
  }
  Table skipped({"SKIPPED", "WHY"});
  for (const auto& [name, why] : report.skipped) skipped.Add(name, why);
  if (!report.skipped.empty()) text += "\n" + skipped.ToString();
  if (soft) text += "\nA soft device copies within the daemon: no bytes crossed a wire.\n";
  std::set<std::string> devices;
  for (const Trial& trial : report.trials) devices.insert(trial.initiator.at("device"));
  if (report.Verdict().ok()) text += "\nPassed on " + Count(devices.size(), "device") + ".\n";
  return text;
}

absl::StatusOr<SelftestOptions> OptionsOf(const Arguments& arguments) {
  SelftestOptions options = arguments.options;
  if (arguments.listen && !arguments.connect.empty()) {
    return Error(Reason::kInvalid, "use --listen on one host and --connect on the other");
  }
  options.thorough = !arguments.report.empty();
  if (arguments.listen && options.thorough) {
    return Error(Reason::kInvalid, "give --report to the side that has --connect");
  }
  ASSIGN_OR_RETURN(options.size, ParseSize(arguments.size));
  if (options.size < 8 || options.size > SelftestOptions::kLargest) {
    return Error(Reason::kInvalid, "--size can be from 8 B to 1 GiB");
  }
  if (options.duration > absl::Hours(1))
    return Error(Reason::kInvalid, "--duration can be at most 1h");
  if (!arguments.gpu.empty() && !absl::SimpleAtoi(arguments.gpu, &options.gpu.emplace())) {
    return Error(Reason::kInvalid, "--gpu takes a number; `rdmaregctl topo` lists them");
  }
  return options;
}

absl::Status Listen(const Context& context, const Arguments& arguments, const Party& party) {
  ASSIGN_OR_RETURN(
      Channel channel,
      Channel::Accept(arguments.bind, arguments.port,
                      context.timeout_given ? context.timeout : absl::InfiniteDuration(),
                      context.timeout));
  absl::Status verdict = RunTarget(party, std::move(channel));
  if (context.json) {
    PrintJson(Json{{"ok", verdict.ok()},
                   {"message", std::string(verdict.message())},
                   {"target", party.DescribeHost()}});
  } else if (verdict.ok()) {
    Print("Passed. The other host has the report.\n");
  }
  return verdict;
}

absl::StatusOr<SelftestReport> Initiate(const Context& context, const Arguments& arguments,
                                        const Party& party) {
  if (!arguments.connect.empty()) {
    ASSIGN_OR_RETURN(Channel channel,
                     Channel::Dial(arguments.connect, arguments.port, context.timeout));
    return RunInitiator(party, std::move(channel));
  }
  ASSIGN_OR_RETURN(auto ends, Channel::Pair(context.timeout));
  // What goes wrong at the target reaches the initiator as an answer.
  const std::jthread target([&] { RunTarget(party, std::move(ends.second)).IgnoreError(); });
  return RunInitiator(party, std::move(ends.first));
}

absl::Status Write(const std::string& path, std::ios::openmode mode, const std::string& text) {
  std::ofstream file(path, mode);
  if (file << text << std::flush) return absl::OkStatus();
  const int error = errno;
  return SystemError(Reason::kInvalid, error, "cannot write the report to " + path);
}

absl::Status Selftest(const Context& context, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const SelftestOptions options, OptionsOf(arguments));
  ASSIGN_OR_RETURN(const Party party, Party::Join(context, options));
  if (arguments.listen) return Listen(context, arguments, party);
  // A bad path should not cost a whole test, nor a test that cannot start an earlier report.
  if (options.thorough) RETURN_IF_ERROR(Write(arguments.report, std::ios::app, ""));
  ASSIGN_OR_RETURN(const SelftestReport report, Initiate(context, arguments, party));
  context.json ? PrintJson(ToJson(report, options)) : Print(Render(report, options));
  if (options.thorough) {
    Json saved = {{"format", kJsonFormat}};
    saved.update(ToJson(Anonymous(report), options));
    RETURN_IF_ERROR(Write(arguments.report, std::ios::trunc,
                          saved.dump(2, ' ', true, Json::error_handler_t::replace) + "\n"));
  }
  return report.Verdict();
}

}  // namespace

void AddSelftest(Command root) {
  const auto given = std::make_shared<Arguments>();
  root.Add("selftest", "Move bytes through each NIC, see a released key refused, and measure",
           [given](const Context& context) { return Selftest(context, *given); })
      .Option("--device", given->options.devices, "Test these devices [all that are up]")
      .Option("--gpu", given->gpu, "Use this GPU's memory on this host [host memory]")
      .Option("--report", given->report,
              "Test more, with every GPU, and write a file for a bug report")
      .Option("--size", given->size, "Of each transfer [1MiB]")
      .Option("--duration", given->options.duration, "Of each of the four measurements [500ms]")
      .Flag("--listen", given->listen, "Be the target of one test from another host")
      .Option("--bind", given->bind, "The address to listen on [all]")
      .Option("--connect", given->connect, "Test against the host that listens")
      .Option("--port", given->port, "The TCP port on which the two hosts meet [18516]");
}

}  // namespace rdmareg::ctl
