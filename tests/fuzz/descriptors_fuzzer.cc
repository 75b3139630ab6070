// The addresses and remote descriptors that come from peers.
#include "proto/peer_formats.h"
#include "tests/fuzz/fuzz.h"

namespace proto = rdmareg::proto;

namespace {

// Whatever is accepted survives a round trip.
template <typename Value>
bool Accepts(const std::string& bytes, Value& value) {
  if (const auto error = proto::Decode(bytes, value)) {
    REQUIRE(!error->message.empty());
    return false;
  }
  Value again;
  REQUIRE(!proto::Decode(proto::Encode(value), again) && again == value);
  return true;
}

}  // namespace

void Fuzz(FuzzedDataProvider& input) {
  // Random bytes would rarely get past the framing, so start from arbitrary values that have it.
  std::string bytes;
  if (input.ConsumeBool()) {
    proto::PeerAddress address;
    input.ConsumeData(&address, sizeof address);
    bytes = proto::Encode(address);
  } else {
    proto::RemoteMemory memory{.access = input.ConsumeIntegral<uint8_t>(),
                               .path = input.ConsumeIntegral<uint8_t>()};
    memory.segments.resize(input.ConsumeIntegralInRange(0, 4));
    for (auto& segment : memory.segments) input.ConsumeData(&segment, sizeof segment);
    bytes = proto::Encode(memory);
  }
  if (input.ConsumeBool()) bytes.resize(input.ConsumeIntegral<uint8_t>());
  while (!bytes.empty() && input.remaining_bytes() > 0) {
    bytes[input.ConsumeIntegral<uint8_t>() % bytes.size()] = input.ConsumeIntegral<char>();
  }

  proto::PeerAddress address;
  Accepts(bytes, address);
  proto::RemoteMemory memory;
  if (Accepts(bytes, memory)) REQUIRE(proto::SoundSegments(memory.segments));
}
