// What every function of the C ABI needs: a guard against exceptions, and structs that carry their
// size.
#ifndef RDMAREG_CLIENT_ABI_GUARD_H_
#define RDMAREG_CLIENT_ABI_GUARD_H_

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "client/support/status.h"
#include "rdmareg/core.h"

namespace rdmareg::client {

// Makes `failure` this thread's last error and returns its reason.
[[gnu::cold]] rdmareg_reason Report(const Status& failure);
// The same for the exception being handled. Lets only a thread's cancellation through.
[[gnu::cold]] rdmareg_reason ReportException();

// Runs `body`, which returns a Status. The standard library's exceptions stop here.
template <typename Body>
rdmareg_reason Guard(Body&& body) {
  try {
    const Status status = body();
    return status.ok() ? RDMAREG_OK : Report(status);
  } catch (...) {
    return ReportException();
  }
}

inline Status NotNull(const void* argument, const char* name) {
  return argument != nullptr ? Status() : Fail(Reason::kInvalid, "`%s` is NULL", name);
}

// Copies a caller's struct that starts with its size. Fields that an older caller lacks are left
// alone; those that only a newer one knows must be zero.
Status CopySized(const void* theirs, void* ours, size_t our_size);

// Reads an options struct. NULL gives all zeros.
template <typename Struct>
Result<Struct> ReadSized(const Struct* theirs) {
  Struct ours{};
  if (theirs != nullptr) RDMAREG_TRY(CopySized(theirs, &ours, sizeof ours));
  // It fills what would be padding, so that a later version can give it a meaning.
  if constexpr (requires { ours.reserved = 0; }) {
    if (ours.reserved != 0) {
      return Fail(Reason::kVersion, "`reserved` is not 0; clear it, or upgrade this library");
    }
  }
  return ours;
}

// Fills as much of a result struct as the caller has room for, and zeroes what we do not know.
Status FillSized(const void* ours, size_t our_size, void* theirs);

template <typename Struct>
Status WriteSized(const Struct& ours, Struct* theirs) {
  return FillSized(&ours, sizeof ours, theirs);
}

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_ABI_GUARD_H_
