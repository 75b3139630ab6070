#include "client/names/model_index.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "base/mapping.h"
#include "client/names/json.h"

namespace rdmareg::client::names {
namespace {

constexpr std::string_view kIndexMagic = "rdmareg-model-1\n";
constexpr uint64_t kBlockAlignment = 256;

struct Extent {
  uint32_t part;
  uint64_t offset;
  uint64_t length;
};

struct Tensor {
  uint64_t block;
  Extent bytes;      // From its lowest byte to its highest.
  std::string form;  // Its type, shape and strides. Equal forms have their elements in like places.
};

struct Model {
  Json fields;
  std::vector<Extent> blocks;
  std::map<std::string, Tensor> tensors;
};

Extent ReadBlock(const Json& block, std::span<const uint64_t> part_lengths) {
  const uint64_t part = Unsigned(block.at("part"));
  const uint64_t offset = Unsigned(block.at("offset"));
  Expect(part < part_lengths.size() - 1 && offset <= part_lengths[part], "a block is misplaced");
  const uint64_t length = std::min(Unsigned(block.at("length")), part_lengths[part] - offset);
  return {static_cast<uint32_t>(part), offset, length};
}

Tensor ReadTensor(const Json& about, std::span<const Extent> blocks) {
  const uint64_t number = Unsigned(about.at("block"));
  Expect(number < blocks.size(), "a tensor has no block");
  const Extent& block = blocks[number];
  const Json& shape = about.at("shape");
  const Json& strides = about.at("strides");
  Expect(shape.is_array() && strides.is_array() && shape.size() == strides.size(),
         "a tensor's strides do not fit its shape");
  std::string form = about.at("dtype").get<std::string>() + ' ' + shape.dump();
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) {
    return {number, {block.part, block.offset, 0}, form};
  }

  const uint64_t itemsize = Unsigned(about.at("itemsize"));
  __int128 low = Unsigned(about.at("offset"));
  __int128 high = low + itemsize;
  const auto check = [&] { Expect(low >= 0 && high <= block.length, "a tensor leaves its block"); };
  check();
  Json steps = Json::array();
  for (size_t i = 0; i < shape.size(); ++i) {
    const uint64_t count = Unsigned(shape[i]);
    Expect(count <= INT64_MAX && strides[i].is_number_integer(), "a tensor's shape is malformed");
    const int64_t stride = count == 1 ? 0 : strides[i].get<int64_t>();
    (stride < 0 ? low : high) += static_cast<__int128>(count - 1) * stride;
    check();
    steps.push_back(stride);
  }
  return {
      number,
      {block.part, block.offset + static_cast<uint64_t>(low), static_cast<uint64_t>(high - low)},
      form + " of " + std::to_string(itemsize) + " bytes, with strides " + steps.dump()};
}

Result<Model> Read(const ModelIndex& index, const char* what) {
  if (!index.text.starts_with(kIndexMagic)) {
    return Fail(Reason::kVersion, "%s is from a newer rdmareg; upgrade this one", what);
  }
  const auto read = [&](Json fields) -> Result<Model> {
    Model model{std::move(fields)};
    Expect(model.fields.at("byte_order").is_string(), "it has no byte order");
    for (const Json& block : model.fields.at("blocks").get_ref<Json::array_t&>()) {
      model.blocks.push_back(ReadBlock(block, index.part_lengths));
    }
    for (const auto& [key, about] : model.fields.at("tensors").get_ref<Json::object_t&>()) {
      model.tensors.emplace(key, ReadTensor(about, model.blocks));
    }
    return model;
  };
  return ReadJson(index.text.substr(kIndexMagic.size()), what, "publish the model again", read);
}

Result<std::set<std::string>> Choose(const Model& model, Patterns patterns, const char* whose) {
  std::set<std::string> keys;
  for (const std::string& pattern : patterns) {
    bool found = model.tensors.contains(pattern);
    if (found) {
      keys.insert(pattern);
      continue;
    }
    for (const auto& [key, tensor] : model.tensors) {
      if (fnmatch(pattern.c_str(), key.c_str(), 0) != 0) continue;
      keys.insert(key);
      found = true;
    }
    if (found) continue;
    return Fail(Reason::kNotFound, "no tensor of the %s matches \"%.300s\"; check the selection",
                whose, Printable(pattern).c_str());
  }
  if (!patterns.empty()) return keys;
  for (const auto& [key, tensor] : model.tensors) keys.insert(key);
  return keys;
}

auto PlaceOf(const Piece& piece) { return std::pair(piece.part, piece.offset); }

// Adds a piece that starts no earlier than the last. It fails if the two disagree on some bytes.
bool Append(std::vector<Piece>& pieces, const Piece& next) {
  if (!pieces.empty() && pieces.back().part == next.part) {
    Piece& last = pieces.back();
    const uint64_t distance = next.offset - last.offset;
    if (distance <= last.length && next.source_part == last.source_part &&
        next.source_offset - last.source_offset == distance) {
      last.length = std::max(last.length, distance + next.length);
      return true;
    }
    if (distance < last.length) return false;
  }
  pieces.push_back(next);
  return true;
}

bool Covers(std::span<const Piece> pieces, const Extent& bytes) {
  if (bytes.length == 0) return true;
  const auto after =
      std::ranges::upper_bound(pieces, std::pair(bytes.part, bytes.offset), {}, PlaceOf);
  return after != pieces.begin() && after[-1].part == bytes.part &&
         after[-1].offset + after[-1].length >= bytes.offset + bytes.length;
}

}  // namespace

Result<Selection> Select(const ModelIndex& source, Patterns patterns) {
  RDMAREG_ASSIGN(Model model, Read(source, "the source's index"));
  RDMAREG_ASSIGN(const std::set<std::string> keys, Choose(model, patterns, "source"));
  std::map<uint64_t, size_t> numbers;  // From the source's blocks to ours.
  for (const std::string& key : keys) numbers[model.tensors.at(key).block] = 0;

  Selection selection;
  Json blocks = Json::array();
  for (auto& [theirs, ours] : numbers) {
    const Extent& block = model.blocks[theirs];
    auto& parts = selection.parts;
    auto part = std::ranges::find(parts, block.part, &Selection::Part::source_part);
    if (part == parts.end()) part = parts.insert(part, {block.part, 0});
    const auto number = static_cast<uint32_t>(part - parts.begin());
    const uint64_t length = RoundUp(std::max<uint64_t>(block.length, 1), kBlockAlignment);
    ours = blocks.size();
    blocks.push_back({{"part", number}, {"offset", part->length}, {"length", length}});
    selection.pieces.push_back({block.part, block.offset, number, part->length, block.length});
    part->length += length;
  }

  Json tensors = Json::object();
  for (const std::string& key : keys) {
    tensors[key] = std::move(model.fields["tensors"][key]);
    tensors[key]["block"] = numbers.at(model.tensors.at(key).block);
  }
  // Other fields, such as the checkpoint that it came from, may not be true of a selection.
  const Json index = {{"byte_order", model.fields["byte_order"]},
                      {"blocks", std::move(blocks)},
                      {"tensors", std::move(tensors)},
                      {"modules", model.fields["modules"]}};
  selection.index = std::string(kIndexMagic) + index.dump(-1, ' ', /*ensure_ascii=*/true);
  return selection;
}

Result<Overwrite> Match(const ModelIndex& source, const ModelIndex& copy, Patterns patterns) {
  RDMAREG_ASSIGN(const Model theirs, Read(source, "the source's index"));
  RDMAREG_ASSIGN(const Model ours, Read(copy, "the copy's index"));
  if (theirs.fields["byte_order"] != ours.fields["byte_order"]) {
    return Fail(Reason::kMismatch, "the source and the copy differ in byte order");
  }
  RDMAREG_ASSIGN(const std::set<std::string> keys, Choose(ours, patterns, "copy"));
  const auto mismatch = [](const std::string& key, const std::string& how) {
    return Fail(Reason::kMismatch,
                "the tensor \"%.300s\" %.600s; leave it out, or pull a new copy and replace this",
                Printable(key).c_str(), Printable(how).c_str());
  };

  std::vector<std::pair<Piece, const std::string*>> wanted;
  for (const std::string& key : keys) {
    const auto found = theirs.tensors.find(key);
    if (found == theirs.tensors.end()) return mismatch(key, "is not in the source");
    const Tensor& from = found->second;
    const Tensor& to = ours.tensors.at(key);
    if (from.form != to.form) {
      return mismatch(key, "is " + from.form + " in the source, and " + to.form + " in the copy");
    }
    if (to.bytes.length == 0) continue;
    wanted.emplace_back(
        Piece{from.bytes.part, from.bytes.offset, to.bytes.part, to.bytes.offset, to.bytes.length},
        &key);
  }
  std::ranges::stable_sort(wanted, {}, [](const auto& each) { return PlaceOf(each.first); });

  Overwrite overwrite;
  for (const auto& [piece, key] : wanted) {
    if (Append(overwrite.pieces, piece)) continue;
    return mismatch(*key, "shares memory with another in the copy, and not so in the source");
  }
  for (const auto& [key, tensor] : ours.tensors) {
    overwrite.whole &= Covers(overwrite.pieces, tensor.bytes);
  }
  return overwrite;
}

}  // namespace rdmareg::client::names
