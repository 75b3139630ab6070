// What a report may say in public. Facts are kept by a list, so that a new one stays out until it
// has been considered.
#include <algorithm>
#include <set>
#include <string_view>

#include "absl/strings/ascii.h"
#include "daemon/ctl/selftest/roles.h"

namespace rdmareg::ctl {
namespace {

constexpr std::string_view kPublicFacts[] = {
    "kernel", "page_size", "rdmaregctl", "rdmaregd", "rdma_core", "device", "provider",
    "health", "dmabuf",    "firmware",   "driver",   "link",      "memory"};

bool IsInWord(char c) {
  return absl::ascii_isalnum(c) || std::string_view("_-.:").find(c) != std::string_view::npos;
}

// An IP, MAC or PCI address has two separators or more. Pointers and keys are long numbers in hex.
bool LooksLikeAnAddress(std::string_view word) {
  return std::ranges::count_if(word, [](char c) { return c == '.' || c == ':'; }) >= 2 ||
         (word.starts_with("0x") && word.size() > std::string_view("0xff").size());
}

std::string Scrub(std::string_view text, const std::set<std::string, std::less<>>& names) {
  std::string scrubbed;
  while (!text.empty()) {
    std::string_view word = text.substr(0, std::ranges::find_if_not(text, IsInWord) - text.begin());
    while (word.ends_with('.') || word.ends_with(':')) word.remove_suffix(1);
    if (word.empty()) word = text.substr(0, 1);
    scrubbed += LooksLikeAnAddress(word) || names.contains(word) ? "[removed]" : word;
    text.remove_prefix(word.size());
  }
  return scrubbed;
}

}  // namespace

SelftestReport Anonymous(SelftestReport report) {
  const std::set<std::string, std::less<>> names = {report.initiator["host"], report.target["host"],
                                                    report.initiator["tenant"],
                                                    report.target["tenant"]};
  const auto keep_public = [&](Note& facts) {
    // If no endpoint could be made, this is still what the user typed.
    if (facts.contains("device")) facts["device"] = Scrub(facts["device"], names);
    std::erase_if(
        facts, [](const auto& fact) { return std::ranges::count(kPublicFacts, fact.first) == 0; });
  };
  keep_public(report.initiator);
  keep_public(report.target);
  for (auto& [device, why] : report.skipped) why = Scrub(why, names);
  for (Trial& trial : report.trials) {
    keep_public(trial.initiator);
    keep_public(trial.target);
    for (auto& [what, why] : trial.omitted) why = Scrub(why, names);
    for (Step& step : trial.steps) {
      if (step.status.ok()) continue;
      step.status =
          MakeError(ReasonOf(step.status), Scrub(std::string(step.status.message()), names));
    }
  }
  return report;
}

}  // namespace rdmareg::ctl
