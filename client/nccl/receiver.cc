#include "client/nccl/receiver.h"

#include <algorithm>
#include <climits>

#include "client/nccl/errors.h"
#include "client/nccl/staging.h"

namespace rdmareg::nccl {

Result<Request*> Receiver::Receive(std::span<const Destination> destinations) {
  for (const Destination& each : destinations) {
    RETURN_IF_FAILED(CheckMessage(each.region, each.data, each.capacity));
  }
  const size_t slot = started_ % kMaxRequests;
  Group& group = groups_[slot];
  if (group.connection != nullptr) return nullptr;

  for (size_t i = 0; i < destinations.size(); ++i) {
    const auto& [data, capacity, tag, region] = destinations[i];
    Offer& offer = offers(slot)[i];
    offer = {.capacity = capacity, .tag = tag, .id = static_cast<uint32_t>(slot * kMaxGroup + i)};
    if (capacity == 0) continue;
    offer.address = region->keys.address + region->OffsetOf(data);
    offer.rkey = region->keys.rkey;
  }
  const rdmareg_slice slice = OfferSlice(slot, destinations.size());
  if (!Post({.size = sizeof(rdmareg_operation),
             .opcode = RDMAREG_OP_SEND,
             .flags = RDMAREG_POST_UNSIGNALLED,
             .local = &slice,
             .local_count = 1})) {
    Poll();
    RETURN_IF_FAILED(failure());
    return nullptr;
  }

  ++started_;
  group.connection = this;
  group.count = destinations.size();
  for (size_t i = 0; i < group.count; ++i) {
    group.messages[i] = {.destination = destinations[i], .awaited = true};
  }
  return &group;
}

Result<Request*> Receiver::Flush(const void* data, const Region* region) {
  RETURN_IF_FAILED(CheckMessage(region, data, 1));
  if (region->flusher == nullptr) return nullptr;
  const auto unused = std::ranges::find(flushes_, nullptr, &Request::connection);
  FlushRequest& request = unused != flushes_.end() ? *unused : flushes_.emplace_back();
  request.flusher = region->flusher.get();
  request.flush = {.memory = region->keys};
  request.flush.memory.address += region->OffsetOf(data);
  RETURN_IF_FAILED(request.flusher->Advance(request.flush).status());
  request.connection = this;
  return &request;
}

Result<bool> Receiver::Test(Request& request, int* sizes) {
  Flusher* const flusher = static_cast<ReceiverRequest&>(request).flusher;
  Result<bool> done = flusher != nullptr
                          ? flusher->Advance(static_cast<FlushRequest&>(request).flush)
                          : TestGroup(static_cast<Group&>(request), sizes);
  if (done.ok() && *done) request.connection = nullptr;
  return done;
}

Result<bool> Receiver::TestGroup(Group& group, int* sizes) {
  const std::span messages = std::span(group.messages).first(group.count);
  const auto waiting = [&] { return std::ranges::any_of(messages, &Message::awaited); };
  if (waiting()) Poll();
  for (Message& message : messages) CopyArrived(message);
  if (waiting()) {
    RETURN_IF_FAILED(failure());
    return false;
  }
  for (const Message& message : messages) {
    if (sizes != nullptr) *sizes++ = static_cast<int>(std::min<uint64_t>(message.size, INT_MAX));
  }
  return true;
}

void Receiver::CopyArrived(Message& message) {
  const auto& [data, capacity, tag, region] = message.destination;
  const uint64_t end = message.size - (message.awaited ? message.size % kLineBytes : 0);
  if (end == message.copied || region->staging == nullptr) return;
  std::byte* const next = data + message.copied;
  CopyFlagsLast(next, region->staging + region->OffsetOf(next), end - message.copied);
  message.copied = end;
}

void Receiver::OnCompletion(const rdmareg_completion& completion) {
  const uint32_t id = completion.immediate & ~kMoreFollows;
  if ((completion.flags & RDMAREG_COMPLETION_BY_WRITE) != 0 && id < kMaxRequests * kMaxGroup) {
    Message& message = groups_[id / kMaxGroup].messages[id % kMaxGroup];
    if (message.awaited && completion.bytes <= message.destination.capacity - message.size) {
      message.size += completion.bytes;
      message.awaited = (completion.immediate & kMoreFollows) != 0;
      return;
    }
  }
  Fail(Error(RDMAREG_PROTOCOL, "the peer sent a message that fits no posted receive"));
}

}  // namespace rdmareg::nccl
