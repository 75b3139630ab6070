// Turns the users and groups of a policy into ids.
#ifndef RDMAREG_DAEMON_TENANT_ACCOUNTS_H_
#define RDMAREG_DAEMON_TENANT_ACCOUNTS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "daemon/tenant/policy.h"

namespace rdmareg {

// Moves what it can from `policy.unresolved` to the policy's lists of ids, and notes the problem of
// the rest. May block without limit: the host's database can be on the network.
void ResolveAccounts(Policy& policy);

// The same for those that are given as numbers, which needs no lookup. Fails if one is left.
absl::Status ResolveNumbers(Policy& policy);

// "FILE:LINE: KEY: problem"
std::string Describe(const Account& account);

// Fails for the first unresolved account of `policy` that `tolerated` does not have.
absl::Status CheckResolved(const Policy& policy, const std::vector<Account>& tolerated = {});

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_ACCOUNTS_H_
