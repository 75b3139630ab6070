// Works out from a model's index which bytes a pull must read. docs/models.md has the index's
// format. It may come from another host, so nothing in it is trusted.
#ifndef RDMAREG_CLIENT_NAMES_MODEL_INDEX_H_
#define RDMAREG_CLIENT_NAMES_MODEL_INDEX_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/support/status.h"

namespace rdmareg::client::names {

// The last part of a model starts with this, whatever the format of its index.
inline constexpr std::string_view kIndexFamily = "rdmareg-model-";

struct ModelIndex {
  std::string_view text;
  std::vector<uint64_t> part_lengths;  // The index's own is the last.
};

// Bytes that go from a part of the source to a part of the copy.
struct Piece {
  uint32_t source_part;
  uint64_t source_offset;
  uint32_t part;
  uint64_t offset;
  uint64_t length;
};

// Each is a tensor's key or a shell pattern, and must match something. None means all tensors.
using Patterns = std::span<const std::string>;

// A new model that has some of the source's tensors.
struct Selection {
  struct Part {
    uint32_t source_part;
    uint64_t length;
  };

  std::vector<Part> parts;  // Without the index.
  std::vector<Piece> pieces;
  std::string index;
};
Result<Selection> Select(const ModelIndex& source, Patterns patterns);

// What gives tensors of a copy the values of the source's tensors with the same keys.
struct Overwrite {
  std::vector<Piece> pieces;
  bool whole = true;  // No tensor of the copy is left out.
};
Result<Overwrite> Match(const ModelIndex& source, const ModelIndex& copy, Patterns patterns);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_MODEL_INDEX_H_
