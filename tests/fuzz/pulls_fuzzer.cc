// What another host can give a pull: a manifest, and the index of a model.
#include <string>
#include <vector>

#include "client/names/manifest.h"
#include "client/names/model_index.h"
#include "tests/fuzz/fuzz.h"

namespace {

using namespace rdmareg::client::names;  // NOLINT(google-build-using-namespace)

// Random bytes would seldom be JSON, so this writes an index with random numbers.
std::string Index(FuzzedDataProvider& input) {
  const auto number = [&](int64_t usual) {
    return std::to_string(input.ConsumeBool() ? input.ConsumeIntegralInRange<int64_t>(-1, usual)
                                              : input.ConsumeIntegral<int64_t>());
  };
  const auto pair = [&](int64_t usual) { return "[" + number(usual) + "," + number(usual) + "]"; };
  const auto block = [&] {
    return R"({"part":)" + number(2) + R"(,"offset":)" + number(512) + R"(,"length":)" +
           number(1024) + "}";
  };
  const auto tensor = [&] {
    return R"({"dtype":"x","block":)" + number(2) + R"(,"offset":)" + number(64) +
           R"(,"itemsize":)" + number(4) + R"(,"shape":)" + pair(4) + R"(,"strides":)" + pair(16) +
           "}";
  };
  return "rdmareg-model-1\n" + (R"({"byte_order":"little","blocks":[)" + block() + "," + block() +
                                R"(],"tensors":{"a":)" + tensor() + R"(,"b":)" + tensor() + "}}");
}

bool Within(uint64_t offset, uint64_t length, uint64_t size) {
  return offset <= size && length <= size - offset;
}

}  // namespace

void Fuzz(FuzzedDataProvider& input) {
  const std::vector<uint64_t> lengths = {1024, 300, 100};
  const std::string text = Index(input);
  const ModelIndex index{text, lengths};
  if (const auto selection = Select(index, {}); selection.ok()) {
    for (const Piece& piece : selection->pieces) {
      REQUIRE(Within(piece.source_offset, piece.length, lengths.at(piece.source_part)));
      REQUIRE(Within(piece.offset, piece.length, selection->parts.at(piece.part).length));
    }
    const auto itself = Match(index, index, {});
    REQUIRE(itself.ok() && itself->whole);
    for (const Piece& piece : itself->pieces) {
      REQUIRE(piece.part < 2 && Within(piece.offset, piece.length, lengths[piece.part]));
    }
  }
  const std::string rest = input.ConsumeRemainingBytesAsString();
  static_cast<void>(Select({"rdmareg-model-1\n" + rest, lengths}, {}));
  static_cast<void>(Manifest::Parse("rdmareg-manifest " + rest));
}
