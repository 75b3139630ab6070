#include "client/peer/memory.h"

#include <fcntl.h>

#include <cerrno>
#include <utility>

#include "client/memory/device_buffer.h"
#include "client/memory/staging_buffer.h"

namespace rdmareg::client::peer {
namespace {

using Direction = StagingBuffer::Direction;

std::vector<Range> InBuffer(const Lease& lease, Ranges ranges) {
  std::vector<Range> moved(ranges.begin(), ranges.end());
  for (Range& range : moved) range.offset += lease.buffer_offset();
  return moved;
}

Status CheckMapped(const Buffer& buffer, Ranges ranges) {
  for (const auto& [offset, length] : ranges) RDMAREG_TRY(buffer.CheckMapped(offset, length));
  return {};
}

const DeviceBuffer* OnGpu(const Buffer& buffer) {
  return dynamic_cast<const DeviceBuffer*>(&buffer);
}

Payload PartsAt(std::byte* start, Ranges ranges) {
  Payload payload;
  for (const auto& [offset, length] : ranges) payload.parts.push_back({start + offset, length});
  return payload;
}

// Copies between the ranges of a GPU's buffer and host memory that has them end to end.
Status CopyBounce(Direction direction, const Buffer& buffer, Ranges ranges, std::byte* bounce,
                  const gpu::Stream& stream) {
  gpu::Runtime& runtime = stream.context().runtime();
  RDMAREG_ASSIGN(const gpu::Scope scope, gpu::Scope::Enter(stream.context()));
  Status status;
  for (gpu::Address host = gpu::AsAddress(bounce); const auto& [offset, length] : ranges) {
    const gpu::Address device = buffer.address + offset;
    const bool in = direction == Direction::kIn;
    status = runtime.Check(
        runtime.QueueCopy(in ? host : device, in ? device : host, length, stream.get()),
        "copy memory for TCP");
    if (!status.ok()) break;
    host += length;
  }
  // No deadline: the bounce buffer is freed next.
  status.Update(AwaitStream(stream.context(), stream.get(), Deadline::max()));
  return status;
}

}  // namespace

bool NeedsArrival(const Lease& lease) {
  const DeviceBuffer* const device = OnGpu(*lease.buffer());
  return lease.path() == Path::kStaged || (device != nullptr && device->needs_flush());
}

Status PrepareToSend(const Lease& lease, Ranges ranges) {
  Buffer& buffer = *lease.buffer();
  if (buffer.path != Path::kStaged && !buffer.remappable) return {};
  const std::vector<Range> in_buffer = InBuffer(lease, ranges);
  RDMAREG_TRY(CheckMapped(buffer, in_buffer));
  return buffer.SyncToPeer(in_buffer, gpu::DeadlineIn(0));
}

Arrival::Arrival(const Lease& lease, Ranges ranges)
    : lease_(lease), ranges_(InBuffer(lease, ranges)) {
  const StagingBuffer* const staging = StagingBuffer::Of(*lease.buffer());
  if (staging == nullptr) return;
  incoming_ = staging->incoming();
  for (const auto& [offset, length] : ranges_) {
    incoming_->Add(this, staging->address + offset, length, IncomingRanges::State::kReading);
  }
}

Arrival::~Arrival() {
  if (incoming_ != nullptr) incoming_->Remove(this);
}

Status Arrival::Finish() const {
  Buffer& buffer = *lease_.buffer();
  RDMAREG_TRY(CheckMapped(buffer, ranges_));
  if (StagingBuffer* const staging = StagingBuffer::Of(buffer)) {
    return staging->Copy(Direction::kOut, ranges_, gpu::DeadlineIn(0));
  }
  if (bounce_ != nullptr) {
    return CopyBounce(Direction::kOut, buffer, ranges_, bounce_.get(), *stream_);
  }
  return OnGpu(buffer) != nullptr ? OnGpu(buffer)->Flush() : Status();
}

Memory& Memory::Of(const Lease& lease) {
  std::shared_ptr<void>& state = lease.peer_state();
  if (state == nullptr) {
    const std::shared_ptr<const Keys> keys = lease.keys();
    state = std::make_shared<Memory>(Regions(lease.registration_offset(), keys->length,
                                             {.access = keys->access & kLocalWrite,
                                              .flags = RDMAREG_RELAXED_ORDERING,
                                              .label = "peers"}));
  }
  return *static_cast<Memory*>(state.get());
}

Result<Payload> Memory::Source(const Lease& lease, Ranges ranges) {
  RDMAREG_TRY(PrepareToSend(lease, ranges));
  Buffer& buffer = *lease.buffer();
  const std::vector<Range> in_buffer = InBuffer(lease, ranges);
  if (OnGpu(buffer) == nullptr) {
    RDMAREG_ASSIGN(std::byte* const start, HostAddress(buffer));
    return PartsAt(start, in_buffer);
  }
  std::shared_ptr<std::byte[]> bounce;
  RDMAREG_ASSIGN(Payload payload, Bounce(buffer, in_buffer, bounce));
  RDMAREG_TRY(CopyBounce(Direction::kIn, buffer, in_buffer, bounce.get(), *stream_));
  return payload;
}

Result<Payload> Memory::Sink(Arrival& arrival) {
  Buffer& buffer = *arrival.lease_.buffer();
  if (OnGpu(buffer) == nullptr) {
    RDMAREG_ASSIGN(std::byte* const start, HostAddress(buffer));
    return PartsAt(start, arrival.ranges_);
  }
  RDMAREG_ASSIGN(Payload payload, Bounce(buffer, arrival.ranges_, arrival.bounce_));
  arrival.stream_ = &*stream_;
  return payload;
}

Result<std::byte*> Memory::HostAddress(Buffer& buffer) {
  if (const StagingBuffer* const staging = StagingBuffer::Of(buffer)) return staging->copy();
  if (buffer.address != 0) return static_cast<std::byte*>(gpu::AsPointer(buffer.address));
  if (mapping_) return mapping_.data();
  RDMAREG_ASSIGN(const PrivateFd fd, buffer.Duplicate());
  // A memfd can have grown since the buffer's size was taken.
  const uint64_t size = regions.offset() + regions.length();
  mapping_ = Mapping::Map(fd.get(), 0, size, PROT_READ | PROT_WRITE);
  if (!mapping_) mapping_ = Mapping::Map(fd.get(), 0, size, PROT_READ);
  if (mapping_) return mapping_.data();
  return Fail(Reason::kUnsupported,
              "there is no RDMA path, and TCP cannot map the lease's descriptor (%s); register "
              "the memory by its pointer",
              ErrnoText(errno).c_str());
}

Result<Payload> Memory::Bounce(const Buffer& buffer, Ranges ranges,
                               std::shared_ptr<std::byte[]>& bounce) {
  if (!stream_) {
    RDMAREG_ASSIGN(stream_, gpu::MakeStream(*buffer.context));
  }
  size_t bytes = 0;
  for (const Range& range : ranges) bytes += range.length;
  bounce.reset(new std::byte[bytes]);
  return Payload{{{bounce.get(), bytes}}, std::shared_ptr<void>(bounce, bounce.get())};
}

}  // namespace rdmareg::client::peer
