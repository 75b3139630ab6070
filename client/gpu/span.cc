#include "client/gpu/span.h"

#include <algorithm>
#include <cinttypes>

namespace rdmareg::client::gpu {

std::optional<Allocation> FindAllocation(Address address) {
  for (const Vendor vendor : kVendors) {
    Runtime* const runtime = Runtime::Running(vendor);
    if (runtime == nullptr) continue;
    // A driver may know an address in the padding after an allocation, or in a freed part of a
    // pool.
    const std::optional<Allocation> found = runtime->Find(address);
    if (found && address - found->base < found->size) return found;
  }
  return std::nullopt;
}

Result<Span> Span::Cover(const Allocation& first, Address start, uint64_t length) {
  Span span(first);
  while (length > span.pieces_.back().end - start) {
    const std::optional<Allocation> next = span.Neighbour(span.pieces_.back().end);
    if (!next) {
      return Fail(Reason::kRange,
                  "the %" PRIu64 " bytes at %#" PRIx64 " leave their %s allocation after %" PRIu64
                  " bytes; use a range within one allocation",
                  length, start, first.context.runtime().name(), span.pieces_.back().end - start);
    }
    span.pieces_.push_back({next->end(), next->id});
  }
  return span;
}

void Span::Widen(uint64_t most, const std::function<bool(uint64_t)>& taken) {
  const auto wanted = [&, base = first_.reserved_base,
                       reserved = first_.reserved_size](Address at) {
    const std::optional<Allocation> chunk = at - base < reserved ? Neighbour(at) : std::nullopt;
    return chunk && size() + chunk->size <= most && !taken(chunk->id) ? chunk : std::nullopt;
  };
  while (const auto next = wanted(pieces_.back().end)) pieces_.push_back({next->end(), next->id});
  std::vector<Piece> before;
  while (const auto previous = wanted(first_.base - 1)) {
    before.push_back({previous->end(), previous->id});
    first_ = *previous;
  }
  pieces_.insert(pieces_.begin(), before.rbegin(), before.rend());
}

std::vector<uint64_t> Span::ids() const {
  std::vector<uint64_t> ids(pieces_.size());
  std::ranges::transform(pieces_, ids.begin(), &Piece::id);
  return ids;
}

std::optional<Allocation> Span::Neighbour(Address address) const {
  if (kind() != Allocation::Kind::kChunk) return std::nullopt;
  const std::optional<Allocation> found = context().runtime().Find(address);
  return found && found->kind == kind() && found->context.gpu == context().gpu ? found
                                                                               : std::nullopt;
}

bool Span::ChunksUnchanged(Address start, uint64_t length) const {
  auto piece = std::ranges::upper_bound(pieces_, start, {}, &Piece::end);
  for (Address at = start; at < start + length; at = piece++->end) {
    if (context().runtime().BufferId(at) != piece->id) return false;
  }
  return true;
}

}  // namespace rdmareg::client::gpu
