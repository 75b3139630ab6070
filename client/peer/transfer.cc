#include "client/peer/transfer.h"

#include <algorithm>
#include <utility>

namespace rdmareg::client::peer {
namespace {

constexpr uint64_t kMinSliceBytes = 64 << 10;

std::vector<PartState> WithoutKeys(std::vector<PartState> parts) {
  for (PartState& part : parts) part.keys = {};
  return parts;
}

Result<Remote> Parse(const PartKeys& keys, uint64_t length) {
  RDMAREG_TRY(keys.status);
  proto::RemoteMemory memory;
  if (proto::Decode(keys.remote, memory)) return Violation("sent damaged keys");
  Remote remote(std::move(memory));
  if (remote.ends.back() != length) return Violation("sent keys of the wrong length");
  return remote;
}

}  // namespace

RemoteOffer::RemoteOffer(uint64_t owner, std::string looked_up, const OfferState& state)
    : peer(owner),
      name(std::move(looked_up)),
      id(state.offer),
      shape(state.shape),
      parts(WithoutKeys(state.parts)),
      keys(parts.size()) {}

Status RemoteOffer::Update(const OfferState& state) {
  ended.Update(state.status);
  if (!ended.ok()) return {};
  if (state.parts.size() != parts.size()) return Violation("changed the size of an offer");
  for (size_t i = 0; i < parts.size(); ++i) {
    keys[i].clear();
    for (const PartKeys& each : state.parts[i].keys) {
      keys[i].push_back({each.device, each.near, Parse(each, parts[i].length)});
    }
  }
  return {};
}

const RemoteOffer::Keys* RemoteOffer::KeysOn(uint32_t part, const std::string& device) const {
  const auto found = std::ranges::find(keys[part], device, &Keys::device);
  return found == keys[part].end() ? nullptr : &*found;
}

Status Transfer::Begin(Lease& lease, const RemotePart& part) {
  if ((part.state().access & (write ? kRemoteWrite : kRemoteRead)) == 0) {
    return Fail(Reason::kDenied, "the offer does not allow a %s; the peer must grant that",
                write ? "write" : "read");
  }
  if (!write && (lease.keys()->access & kLocalWrite) == 0) {
    return Fail(Reason::kDenied,
                "a read writes to its lease, and this one has no local write access");
  }
  if (lists.empty() || lists.back().lease != &lease || lists.back().part.offer != part.offer ||
      lists.back().part.index != part.index) {
    lists.push_back({&lease, part});
  }
  return {};
}

Status Transfer::Add(uint64_t offset, uint64_t remote_offset, uint64_t length) {
  RangeList& list = lists.back();
  RDMAREG_TRY(CheckRange("lease", offset, length, list.lease->length()));
  RDMAREG_TRY(CheckRange("offer", remote_offset, length, list.part.state().length));
  if (length == 0) return {};
  bytes += length;
  const auto ends_at = [](const Range& range) { return range.offset + range.length; };
  if (!list.local.empty() && ends_at(list.local.back()) == offset &&
      ends_at(list.remote.back()) == remote_offset) {
    list.remote.back().length = list.local.back().length += length;
  } else {
    list.local.push_back({offset, length});
    list.remote.push_back({remote_offset, length});
  }
  return {};
}

void Transfer::Cut(size_t rails) {
  const uint64_t limit =
      std::clamp(bytes / std::max<size_t>(rails, 1) + 1, kMinSliceBytes, kMaxSliceBytes);
  for (RangeList& list : lists) {
    for (std::vector<Range>* ranges : {&list.local, &list.remote}) {
      for (auto [offset, length] : std::exchange(*ranges, {})) {
        for (; length > limit; offset += limit, length -= limit) ranges->push_back({offset, limit});
        ranges->push_back({offset, length});
      }
    }
    for (size_t first = 0, count = 0; first < list.local.size(); first += count) {
      uint64_t size = 0;
      for (count = 0; first + count < list.local.size() && count < kMaxSliceRanges &&
                      size + list.local[first + count].length <= limit;
           ++count) {
        size += list.local[first + count].length;
      }
      waiting.push_back({this, &list, Ranges(list.local).subspan(first, count),
                         Ranges(list.remote).subspan(first, count), size});
    }
  }
}

}  // namespace rdmareg::client::peer
