#include "daemon/admin/drains.h"

#include <unistd.h>

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "daemon/admin/actions.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

// The record's other lines are "host", "device NAME" and "tenant NAME".
constexpr char kFirstLine[] = "rdmareg drains 1";

}  // namespace

void Drains::Restore() {
  if (access(path_.c_str(), F_OK) != 0) return;
  const std::vector<std::string> lines =
      absl::StrSplit(ReadFile(path_).value_or(""), '\n', absl::SkipEmpty());
  if (lines.empty() || lines.front() != kFirstLine) {
    return Log(Severity::kError,
               "%s is damaged or from a newer release, so nothing is drained; drain again", path_);
  }
  for (size_t i = 1; i < lines.size(); ++i) {
    const std::pair<std::string, std::string> words =
        absl::StrSplit(lines[i], absl::MaxSplits(' ', 1));
    const auto& [kind, name] = words;
    if (kind == "host") host_.draining = true;
    if (kind == "device") host_.drained.Set(name, true);
    if (kind == "tenant") host_.tenants.FindOrAdd(name)->tenant->set_draining(true);
    Log(Severity::kWarning, "still draining, until `rdmaregctl undrain %s`", lines[i]);
  }
}

absl::StatusOr<v1::DrainResponse> Drains::Apply(const v1::DrainRequest& request) {
  absl::MutexLock lock(&mu_);
  ASSIGN_OR_RETURN(v1::DrainResponse left, Drain(host_, request));
  RETURN_IF_ERROR(WithContext(Save(), "that is done, but a restart would undo it"));
  return left;
}

absl::Status Drains::Save() {
  std::string text = absl::StrCat(kFirstLine, "\n", host_.draining ? "host\n" : "");
  for (const std::string& name : host_.drained.All()) absl::StrAppend(&text, "device ", name, "\n");
  for (const auto& state : host_.tenants.All()) {
    if (state->tenant->draining()) absl::StrAppend(&text, "tenant ", state->tenant->name(), "\n");
  }
  return ReplaceFile(path_, text);
}

}  // namespace rdmareg
