// What lies behind a range of addresses that a GPU runtime handed out.
#ifndef RDMAREG_CLIENT_GPU_SPAN_H_
#define RDMAREG_CLIENT_GPU_SPAN_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "client/gpu/runtime.h"

namespace rdmareg::client::gpu {

// Asks the runtimes that the program has started, and starts none.
std::optional<Allocation> FindAllocation(Address address);

// One allocation, or a run of VMM chunks with no gap.
class Span {
 public:
  // The least that covers `length` bytes from `start`, which lies in `first`. Fails if they leave
  // the allocation.
  static Result<Span> Cover(const Allocation& first, Address start, uint64_t length);

  // Adds the chunks on both sides, up to a gap, the reservation's end or a chunk that is `taken`,
  // while the span stays within `most` bytes.
  void Widen(uint64_t most, const std::function<bool(uint64_t id)>& taken);

  // Whether these addresses, which are within the span, hold what they held when it was made.
  bool Unchanged(Address start, uint64_t length) const {
    return pieces_.size() == 1 ? first_.context.runtime().BufferId(start) == first_.id
                               : ChunksUnchanged(start, length);
  }

  const Context& context() const { return first_.context; }
  Allocation::Kind kind() const { return first_.kind; }
  Address base() const { return first_.base; }
  uint64_t size() const { return pieces_.back().end - base(); }
  std::vector<uint64_t> ids() const;

 private:
  struct Piece {
    Address end;
    uint64_t id;
  };

  explicit Span(const Allocation& first) : first_(first), pieces_{{first.end(), first.id}} {}

  // The chunk at `address`, if it could be part of this span.
  std::optional<Allocation> Neighbour(Address address) const;
  bool ChunksUnchanged(Address start, uint64_t length) const;

  Allocation first_;
  std::vector<Piece> pieces_;  // In order, from `first_` on.
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_SPAN_H_
