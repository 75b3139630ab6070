#include "daemon/tenant/accounts.h"

#include <grp.h>
#include <pwd.h>

#include <cerrno>
#include <vector>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

template <typename Entry, typename Id, typename Lookup>
absl::StatusOr<Id> Find(const char* kind, const std::string& name, Lookup lookup, Id Entry::*id) {
  // A group's entry lists all its members, so it has no bound.
  for (std::vector<char> buffer(1024);; buffer.resize(2 * buffer.size())) {
    Entry entry{};
    Entry* found = nullptr;
    const int error = lookup(name.c_str(), &entry, buffer.data(), buffer.size(), &found);
    if (found != nullptr) return entry.*id;
    if (error == ERANGE) continue;
    if (error != 0 && error != ENOENT) {
      return SystemError(Reason::kUnavailable, error, absl::StrFormat("cannot look up %s", name));
    }
    return Error(Reason::kNotFound, R"(expected a %s of this host or a number, not "%s")", kind,
                 name);
  }
}

}  // namespace

absl::StatusOr<uid_t> FindUser(const std::string& name) {
  return Find("user", name, getpwnam_r, &passwd::pw_uid);
}

absl::StatusOr<gid_t> FindGroup(const std::string& name) {
  return Find("group", name, getgrnam_r, &group::gr_gid);
}

}  // namespace rdmareg
