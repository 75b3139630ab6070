#include "daemon/device/verbs/quirks.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "daemon/device/sysfs.h"

namespace rdmareg {
namespace {

// No call gives the release, but the file is named like libibverbs.so.1.14.44.0.
int ReadRelease() {
  constexpr size_t kPosition = 4;
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&ibv_port_state_str), &library) == 0) return 0;
  const std::vector<std::string> parts = absl::StrSplit(LinkName(library.dli_fname), '.');
  int release = 0;
  return parts.size() > kPosition && absl::SimpleAtoi(parts[kPosition], &release) ? release : 0;
}

}  // namespace

int RdmaCoreRelease() {
  static const int release = ReadRelease();
  return release;
}

Quirks Quirks::Of(std::string_view provider, int release) {
  if (provider == "bnxt_re") {
    return {.wrong_fetch_and_add = release < 47,
            .stale_after_reset = release < 47,
            .empty_takes_length = release < 50,
            .first_with_dmabuf = 48};
  }
  if (provider == "hns") return {.copies_receives = true};
  if (provider == "mlx5") return {.first_with_dmabuf = 34};
  if (provider == "irdma") return {.first_with_dmabuf = 45};
  if (provider == "mana") return {.first_with_dmabuf = 57};
  if (provider == "ionic") return {.first_with_dmabuf = 61};
  return {};
}

}  // namespace rdmareg
