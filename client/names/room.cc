#include "client/names/room.h"

#include <fstream>
#include <limits>
#include <string>

namespace rdmareg::client::names {
namespace {

// Below this, reading /proc/meminfo would be a large share of the allocation's time.
constexpr uint64_t kCheckedBytes = 16 << 20;

std::string SizeText(uint64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? Format("%.1f MiB", mebibytes) : Format("%.1f GiB", mebibytes / 1024);
}

Status Shortage(const std::string& place, uint64_t length, uint64_t free, const char* remedy) {
  return Fail(Reason::kExhausted,
              "%s is out of memory: the name needs %s, and %s is free; remove names that are not "
              "in use (`rdmareg list` shows them), %s",
              place.c_str(), SizeText(length).c_str(), SizeText(free).c_str(), remedy);
}

}  // namespace

Status CheckHostRoom(uint64_t length) {
  if (length < kCheckedBytes) return {};
  std::ifstream lines("/proc/meminfo");
  uint64_t free = 0;
  std::string field;
  for (uint64_t kibibytes = 0; lines >> field >> kibibytes;) {
    if (field == "MemAvailable:" || field == "SwapFree:") free += kibibytes << 10;
    lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  if (free == 0 || length <= free) return {};  // A sandbox may hide /proc.
  return Shortage("this host", length, free, "or put this one on a GPU");
}

Status ExplainGpuShortage(const gpu::Context& context, uint64_t length, const Status& failure) {
  size_t free = 0;
  size_t total = 0;
  if (failure.reason() != Reason::kExhausted ||
      !gpu::Call(context, "count free memory", &gpu::api::SharedCalls::MemoryInfo, &free, &total)
           .ok()) {
    return failure;
  }
  return Shortage(
      Format("GPU %d", context.gpu.ordinal), length, free,
      "free what the framework has cached (torch.cuda.empty_cache), or use another GPU");
}

}  // namespace rdmareg::client::names
