#include "client/memory/host_range.h"

#include <sys/ioctl.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <optional>

namespace rdmareg::client {
namespace {

struct Area {
  uint64_t end;
  bool readable;
  bool writable;
};

// Linux 6.11's procmap_query, which our build hosts' headers predate.
struct AreaQuery {
  uint64_t size = sizeof(AreaQuery);
  uint64_t query_flags = 0;
  uint64_t address = 0;
  uint64_t start = 0;
  uint64_t end = 0;
  uint64_t flags = 0;
  uint64_t unused[7] = {};
};
constexpr auto kQueryArea = _IOWR('f', 17, AreaQuery);
constexpr uint64_t kAreaReadable = 1;
constexpr uint64_t kAreaWritable = 2;

// The mapping at `address`. Addresses must rise from call to call.
std::optional<Area> AreaAt(FILE* maps, uint64_t address) {
  AreaQuery query{.address = address};
  if (ioctl(fileno(maps), kQueryArea, &query) == 0) {
    return Area{query.end, (query.flags & kAreaReadable) != 0, (query.flags & kAreaWritable) != 0};
  }
  if (errno == ENOENT) return std::nullopt;

  uint64_t start = 0;
  uint64_t end = 0;
  char mode[5] = {};
  while (std::fscanf(maps, "%" SCNx64 "-%" SCNx64 " %4s%*[^\n]", &start, &end, mode) == 3 &&
         start <= address) {
    if (address < end) return Area{end, mode[0] == 'r', mode[1] == 'w'};
  }
  return std::nullopt;
}

}  // namespace

Result<Protection> ProtectionOf(uintptr_t start, uint64_t length) {
  // /proc/self/maps is empty once the first thread has exited, and qemu-user's leaves areas out.
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(std::fopen("/proc/thread-self/maps", "re"),
                                                   std::fclose);
  if (!maps) return FailErrno(errno, "cannot check the memory against /proc/thread-self/maps");
  Protection protection = Protection::kWritable;
  for (uint64_t at = start; at - start < length;) {
    const std::optional<Area> area = AreaAt(maps.get(), at);
    if ((!area || !area->readable) && at == start) {
      return Fail(Reason::kInvalid,
                  "%#" PRIxPTR
                  " is neither host memory nor in a live GPU allocation; it may have been freed, "
                  "or belong to another process",
                  start);
    }
    if (!area || !area->readable) {
      return Fail(Reason::kRange,
                  "the %" PRIu64 " bytes at %#" PRIxPTR " leave mapped memory after %" PRIu64
                  " bytes; check the length",
                  length, start, at - start);
    }
    if (!area->writable) protection = Protection::kReadOnly;
    at = area->end;
  }
  return protection;
}

}  // namespace rdmareg::client
