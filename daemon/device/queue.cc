#include "daemon/device/queue.h"

#include <initializer_list>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

absl::Status CheckSges(std::span<const Sge> sges, uint32_t limit) {
  if (sges.size() <= limit) return absl::OkStatus();
  return Error(Reason::kInvalid, "a request has %d scatter-gather elements; the endpoint takes %d",
               sges.size(), limit);
}

}  // namespace

absl::Status Validate(const Connection& c) {
  struct Field {
    const char* name;
    uint32_t value;
    uint32_t limit;
  };
  constexpr uint32_t k24Bits = 0xffffff;
  for (const Field& field : std::initializer_list<Field>{
           {"the GID index", c.gid_index, 255},
           {"the local PSN", c.local_psn, k24Bits},
           {"the remote PSN", c.remote_psn, k24Bits},
           {"the remote queue pair number", c.remote_queue_pair, k24Bits},
           {"the service level", c.service_level, 15},
           {"the timeout", c.timeout, 31},
           {"the retry count", c.retries, 7},
           {"the RNR retry count", c.rnr_retries, 7},
           {"the RNR timer", c.rnr_timer, 31},
       }) {
    if (field.value > field.limit) {
      return Error(Reason::kInvalid, "%s is %d; it can be at most %d", field.name, field.value,
                   field.limit);
    }
  }
  if (!IsMtu(c.mtu)) {
    return Error(Reason::kInvalid, "the MTU is %d; it can be 256, 512, 1024, 2048 or 4096", c.mtu);
  }
  if (c.remote_gid.IsZero() && c.remote_lid == 0) {
    return Error(Reason::kInvalid, "the peer's address has neither a GID nor a LID");
  }
  return absl::OkStatus();
}

uint32_t RnrDelay(uint8_t rnr_timer) {
  if (rnr_timer == 1) return 10;
  // From 2 on the steps are 20, 30, 40, 60, 80, 120 and so on, and 0 is the one after 31.
  const uint32_t step = (rnr_timer == 0 ? 32 : rnr_timer) - 2;
  return (step % 2 == 0 ? 20U : 30U) << (step / 2);
}

absl::Status Validate(const SendRequest& request, const QueuePairOptions& options) {
  if (request.opcode > Opcode::kFetchAndAdd) {
    return Error(Reason::kInvalid, "operation %d does not go on a send queue",
                 static_cast<int>(request.opcode));
  }
  if (!Supports(options.transport, request.opcode)) {
    return Error(Reason::kUnsupported, "UC has no %s; use an RC endpoint", NameOf(request.opcode));
  }
  if (IsAtomic(request.opcode) && (request.local.size() != 1 || request.local[0].length != 8)) {
    return Error(Reason::kInvalid, "%s needs one local range of 8 bytes", NameOf(request.opcode));
  }
  // Some providers refuse this at the post, and others leave it to the peer, which is fatal.
  if (IsAtomic(request.opcode) && request.remote_address % 8 != 0) {
    return Error(Reason::kInvalid, "%s needs a remote address that is aligned to 8 bytes",
                 NameOf(request.opcode));
  }
  return CheckSges(request.local, options.send_sges);
}

absl::Status Validate(const ReceiveRequest& request, const QueuePairOptions& options) {
  return CheckSges(request.local, options.receive_sges);
}

absl::Status QueueFullError(const char* queue, uint32_t depth) {
  return Error(Reason::kBusy, "the %s queue of %d entries is full; take completions first", queue,
               depth);
}

absl::Status NotConnectedError() {
  return Error(Reason::kInvalid, "the endpoint is not connected; connect it before sending");
}

absl::Status NotResetError() {
  return Error(Reason::kInvalid, "the endpoint is connected or in error; reset it first");
}

}  // namespace rdmareg
