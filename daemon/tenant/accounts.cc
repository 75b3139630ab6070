#include "daemon/tenant/accounts.h"

#include <grp.h>
#include <pwd.h>

#include <cerrno>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

template <typename Entry, typename Lookup>
absl::StatusOr<uint32_t> LookUp(const char* kind, const std::string& name, Lookup lookup,
                                uint32_t Entry::*id) {
  // A group's entry lists all its members, so it has no bound.
  for (std::vector<char> buffer(1024);; buffer.resize(2 * buffer.size())) {
    Entry entry{};
    Entry* found = nullptr;
    const int error = lookup(name.c_str(), &entry, buffer.data(), buffer.size(), &found);
    if (found != nullptr) return entry.*id;
    if (error == ERANGE) continue;
    if (error != 0 && error != ENOENT) {
      return SystemError(Reason::kUnavailable, error, "cannot look up " + name);
    }
    return Error(Reason::kNotFound, R"(expected a %s of this host or a number, not "%s")", kind,
                 name);
  }
}

bool IsNumber(const Account& account) { return absl::c_all_of(account.name, absl::ascii_isdigit); }

absl::StatusOr<uint32_t> IdOf(const Account& account) {
  if (uint32_t id = 0; IsNumber(account) && absl::SimpleAtoi(account.name, &id)) return id;
  return account.role == Account::Role::kUser
             ? LookUp("user", account.name, getpwnam_r, &passwd::pw_uid)
             : LookUp("group", account.name, getgrnam_r, &group::gr_gid);
}

absl::Status Resolve(const Account& account, Policy& policy) {
  ASSIGN_OR_RETURN(const uint32_t id, IdOf(account));
  if (account.role == Account::Role::kReaderGroup) {
    policy.reader_gids.push_back(id);
    return absl::OkStatus();
  }
  const auto ids = account.role == Account::Role::kUser ? &TenantRule::uids : &TenantRule::gids;
  TenantRule& own = *absl::c_find_if(
      policy.tenants, [&](const TenantRule& rule) { return rule.name == account.tenant; });
  for (const TenantRule& other : policy.tenants) {
    if (&other == &own || own.per_job() || other.per_job()) continue;
    if (!absl::c_linear_search(other.*ids, id)) continue;
    return Error(Reason::kInvalid, "id %d is in tenant %s too; expected it in one", id, other.name);
  }
  (own.*ids).push_back(id);
  return absl::OkStatus();
}

}  // namespace

void ResolveAccounts(Policy& policy) {
  for (Account& account : std::exchange(policy.unresolved, {})) {
    const absl::Status resolved = Resolve(account, policy);
    if (resolved.ok()) continue;
    const Reason reason = ReasonOf(resolved);
    account.problem = std::string(resolved.message());
    account.lookup_failed = reason != Reason::kNotFound && reason != Reason::kInvalid;
    policy.unresolved.push_back(std::move(account));
  }
}

absl::Status ResolveNumbers(Policy& policy) {
  for (const Account& account : policy.unresolved) {
    if (IsNumber(account)) RETURN_IF_ERROR(WithContext(Resolve(account, policy), account.where));
  }
  std::erase_if(policy.unresolved, IsNumber);
  return absl::OkStatus();
}

std::string Describe(const Account& account) {
  return absl::StrCat(account.where, ": ",
                      account.problem.empty() ? "the lookup of " + account.name + " has not ended"
                                              : account.problem);
}

absl::Status CheckResolved(const Policy& policy, const std::vector<Account>& tolerated) {
  for (const Account& account : policy.unresolved) {
    const auto same = [&](const Account& known) {
      return known.role == account.role && known.name == account.name;
    };
    if (absl::c_none_of(tolerated, same)) return MakeError(Reason::kInvalid, Describe(account));
  }
  return absl::OkStatus();
}

}  // namespace rdmareg
