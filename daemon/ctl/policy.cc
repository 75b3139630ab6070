// rdmaregctl policy.
#include <grp.h>
#include <pwd.h>

#include <map>
#include <memory>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/support/error.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

struct Subject {
  std::string user;
  uint32_t pid = 0;
};

// With the groups that a login would get.
absl::StatusOr<v1::PolicyRequest::User> FindUser(const std::string& text) {
  v1::PolicyRequest::User user;
  uid_t uid = 0;
  const bool number = absl::SimpleAtoi(text, &uid);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
  const passwd* const entry = number ? getpwuid(uid) : getpwnam(text.c_str());
  if (entry == nullptr && !number) {
    return Error(Reason::kNotFound, "this host has no user %s; give a name or a number", text);
  }
  user.set_uid(number ? uid : entry->pw_uid);
  if (entry == nullptr) return user;

  std::vector<gid_t> gids(1);
  int count = 1;
  while (getgrouplist(entry->pw_name, entry->pw_gid, gids.data(), &count) < 0) gids.resize(count);
  user.mutable_gids()->Add(gids.begin(), gids.begin() + count);
  return user;
}

// As a configuration file.
std::string Render(const v1::PolicyReport& report) {
  std::string text;
  if (!report.why().empty()) {
    absl::StrAppend(&text, "# ", report.tenant().empty() ? "Refused" : "Tenant " + report.tenant(),
                    ": ", report.why(), ".\n");
  }
  for (const std::string& file : report.files()) absl::StrAppend(&text, "# From ", file, "\n");
  if (report.files().empty() && !report.partial()) text += "# From the built-in defaults\n";
  for (const v1::PolicyReport::Table& table : report.tables()) {
    absl::StrAppend(&text, "\n[", table.name(), "]\n");
    const std::map<std::string, std::string> sorted(table.settings().begin(),
                                                    table.settings().end());
    for (const auto& [key, value] : sorted) absl::StrAppend(&text, key, " = ", value, "\n");
  }
  return text;
}

absl::Status ShowPolicy(const Context& context, const Subject& subject) {
  v1::PolicyRequest request;
  if (subject.pid != 0) request.set_pid(subject.pid);
  if (!subject.user.empty()) {
    if (request.has_pid()) return Error(Reason::kInvalid, "give --user or --pid, not both");
    ASSIGN_OR_RETURN(*request.mutable_user(), FindUser(subject.user));
  }
  return Show(context, Call<v1::PolicyReport>(context, "GetPolicy", request), Render);
}

}  // namespace

void AddPolicy(Command root) {
  const auto subject = std::make_shared<Subject>();
  root.Add("policy", "Print the policy in force, or what it gives one user or process",
           [subject](const Context& context) { return ShowPolicy(context, *subject); })
      .Option("--user", subject->user, "The tenant of this user, outside any job")
      .Option("--pid", subject->pid, "The tenant that this process would get now");
}

}  // namespace rdmareg::ctl
