// A request ring whose client writes anything, to any slot and to the tail, at any time.
#include "daemon/transfer/message.h"
#include "tests/fuzz/fuzz.h"

using namespace rdmareg;  // NOLINT(google-build-using-namespace)

void Fuzz(FuzzedDataProvider& input) {
  constexpr uint32_t kEntries = 32;
  const MessageRules rules{.receives = input.ConsumeBool(),
                           .reliable = input.ConsumeBool(),
                           .max_gather = input.ConsumeIntegralInRange<uint32_t>(1, kMaxGather),
                           .max_bytes = input.ConsumeIntegral<uint32_t>()};
  proto::RequestCursors cursors{};
  std::vector<proto::Slot<proto::Request>> slots(kEntries);
  RequestRing ring(cursors, slots.data(), kEntries);

  while (input.remaining_bytes() > 0) {
    for (int count = input.ConsumeIntegralInRange(0, 20); count > 0; --count) {
      proto::Request request{};
      input.ConsumeData(&request, sizeof request);
      slots[cursors.tail++ % kEntries].Store(request);
    }
    if (input.ConsumeIntegral<uint8_t>() == 1) cursors.tail = input.ConsumeIntegral<uint64_t>();
    if (input.ConsumeBool()) ring.Retire(ring.next());

    const std::optional<uint64_t> waiting = ring.Waiting();
    if (!waiting) return;
    REQUIRE(*waiting <= kEntries);
    if (*waiting == 0) continue;

    const uint64_t before = ring.next();
    Message message;
    const proto::Fault fault = ReadMessage(ring, *waiting, rules, message);
    REQUIRE(ring.next() > before && ring.next() - before <= *waiting);
    if (fault == proto::Fault::kGarbled) return;
    if (fault != proto::Fault::kNone) continue;

    uint64_t bytes = 0;
    for (const proto::Request& piece : message.pieces()) bytes += piece.length;
    REQUIRE(message.count <= rules.max_gather);
    REQUIRE(message.bytes == bytes && bytes <= rules.max_bytes);
    REQUIRE((message.head().opcode == proto::Opcode::kReceive) == rules.receives);
    REQUIRE(rules.reliable || message.head().opcode != proto::Opcode::kRead);
  }
}
