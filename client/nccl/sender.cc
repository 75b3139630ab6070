#include "client/nccl/sender.h"

#include <algorithm>
#include <climits>
#include <cstring>

#include "client/nccl/errors.h"

namespace rdmareg::nccl {
namespace {

// A staged message goes in pieces, so that our copy, the wire and the peer's copy overlap.
constexpr uint64_t kStagedPieceBytes = 256 << 10;

}  // namespace

Result<Request*> Sender::Send(const void* data, size_t size, int tag, const Region* region) {
  RETURN_IF_FAILED(CheckMessage(region, data, size));
  Poll();
  RETURN_IF_FAILED(failure());
  Message& message = messages_[started_ % kMaxRequests];
  const auto offer = std::ranges::find(unused_offers_, tag, &Offer::tag);
  if (message.connection != nullptr || offer == unused_offers_.end()) return nullptr;
  if (size > offer->capacity) {
    Fail(Error(RDMAREG_MISMATCH,
               "a message of %zu bytes met a receive of %lu; check that all ranks make the same "
               "calls, with the same sizes and NCCL settings",
               size, offer->capacity));
    RETURN_IF_FAILED(failure());
    return nullptr;
  }

  message = {
      {this}, *offer, size == 0 ? nullptr : region, static_cast<const std::byte*>(data), size};
  unused_offers_.erase(offer);
  ++started_;
  PostWrites();
  return &message;
}

Result<bool> Sender::Test(Request& request, int* sizes) {
  auto& message = static_cast<Message&>(request);
  if (!message.done) {
    Poll();
    PostWrites();
  }
  if (!message.done) {
    RETURN_IF_FAILED(failure());
    return false;
  }
  if (sizes != nullptr) *sizes = static_cast<int>(std::min<uint64_t>(message.size, INT_MAX));
  message.connection = nullptr;
  return true;
}

void Sender::OnCompletion(const rdmareg_completion& completion) {
  if (completion.opcode != RDMAREG_OP_RECEIVE) {
    messages_[completion.tag].done = true;
    return;
  }
  const size_t count = completion.bytes / sizeof(Offer);
  if (count == 0 || count > kMaxGroup || completion.bytes % sizeof(Offer) != 0 ||
      unused_offers_.size() + count > kMaxRequests * kMaxGroup) {
    return Fail(Error(RDMAREG_PROTOCOL, "the peer sent malformed offers, or too many"));
  }
  const Offer* const first = offers(completion.tag);
  unused_offers_.insert(unused_offers_.end(), first, first + count);
}

void Sender::PostWrites() {
  while (posted_ < started_) {
    const size_t slot = posted_ % kMaxRequests;
    Message& message = messages_[slot];
    const rdmareg_slice piece = PrepareWrite(message);
    const bool last = message.posted_bytes + piece.length == message.size;
    if (!Post({.size = sizeof(rdmareg_operation),
               .opcode = RDMAREG_OP_WRITE_IMMEDIATE,
               .flags = RDMAREG_POST_RAW_REMOTE | (last ? 0U : RDMAREG_POST_UNSIGNALLED),
               .tag = slot,
               .local = &piece,
               .local_count = piece.length == 0 ? 0U : 1U,
               .immediate = message.offer.id | (last ? 0 : kMoreFollows),
               .remote_address = message.offer.address + message.posted_bytes,
               .rkey = message.offer.rkey})) {
      return;
    }
    message.posted_bytes += piece.length;
    if (last) ++posted_;
  }
}

// Finds the message's next piece, and copies it if it is staged.
rdmareg_slice Sender::PrepareWrite(const Message& message) const {
  const Region* const region = message.region;
  if (region == nullptr) return {};
  const std::byte* const next = message.data + message.posted_bytes;
  rdmareg_slice piece{region->lease.get(), region->OffsetOf(next),
                      std::min<uint64_t>(message.size - message.posted_bytes, max_write_bytes())};
  if (region->staging != nullptr) {
    piece.length = std::min(piece.length, kStagedPieceBytes);
    std::memcpy(region->staging + piece.offset, next, piece.length);
  }
  return piece;
}

}  // namespace rdmareg::nccl
