#include "client/gpu/sync.h"

#include "client/gpu/device_buffer.h"
#include "client/gpu/twin.h"

namespace rdmareg::client::gpu {
namespace {

Status Sync(Twin::Direction direction, Lease& lease, uint64_t offset, uint64_t length,
            const Order& order, Deadline deadline) {
  Buffer& buffer = *lease.buffer();
  RDMAREG_TRY(order.Await(ContextOf(buffer), deadline));
  Twin* const twin = Twin::Of(buffer);
  const Twin::Range range{lease.buffer_offset() + offset, length};
  return twin != nullptr ? twin->Copy(direction, {&range, 1}, deadline) : Status();
}

}  // namespace

std::optional<Context> ContextOf(Buffer& buffer) {
  if (const Twin* const twin = Twin::Of(buffer)) return twin->context();
  const auto* const device = dynamic_cast<const DeviceBuffer*>(&buffer);
  return device != nullptr ? std::optional(device->context()) : std::nullopt;
}

Status SyncToPeer(Lease& lease, uint64_t offset, uint64_t length, const Order& order,
                  Deadline deadline) {
  return Sync(Twin::Direction::kIntoTwin, lease, offset, length, order, deadline);
}

Status SyncFromPeer(Lease& lease, uint64_t offset, uint64_t length, const Order& order,
                    Deadline deadline) {
  if (lease.path() == Path::kStaged && (lease.keys()->access & kRemoteModify) == 0) {
    // The twin holds at best an old copy, which would overwrite the program's bytes.
    return Fail(Reason::kDenied,
                "no peer can have written to this staged lease; register it with remote write");
  }
  RDMAREG_TRY(Sync(Twin::Direction::kOutOfTwin, lease, offset, length, order, deadline));
  const auto* const device = dynamic_cast<const DeviceBuffer*>(lease.buffer().get());
  return device != nullptr ? device->Flush() : Status();
}

}  // namespace rdmareg::client::gpu
