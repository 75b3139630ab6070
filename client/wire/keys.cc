#include "client/wire/keys.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>

#include "base/printable.h"

namespace rdmareg::client {

Result<const Placement*> Keys::On(const char* device) const {
  if (device == nullptr && placements.size() == 1) return placements.data();
  std::string names;
  for (const Placement& placement : placements) {
    if (device != nullptr && std::strcmp(device, placement.device) == 0) return &placement;
  }
  for (const Placement& placement : placements) {
    names += (names.empty() ? "" : ", ") + std::string(placement.device);
  }
  if (device == nullptr) {
    return Fail(Reason::kMismatch, "the lease has keys on %s; name one device", names.c_str());
  }
  RDMAREG_TRY(CheckNotLost(device));
  return Fail(Reason::kMismatch, "the lease has keys on %s, not on %s; register it on that device",
              names.c_str(), Printable(device).c_str());
}

Status Keys::CheckNotLost(const char* device) const {
  if (std::find(lost.begin(), lost.end(), std::string_view(device)) == lost.end()) return {};
  return Fail(Reason::kDevice,
              "the lease's keys on %s died with that NIC; use its other NICs, or register the "
              "memory again once this one is back",
              device);
}

std::vector<rdmareg_segment> Slice(std::span<const rdmareg_segment> segments, uint64_t offset,
                                   uint64_t length) {
  std::vector<rdmareg_segment> slice;
  for (rdmareg_segment segment : segments) {
    if (length == 0) break;
    if (offset >= segment.length) {
      offset -= segment.length;
      continue;
    }
    segment.address += offset;
    segment.length = std::min(segment.length - offset, length);
    length -= segment.length;
    offset = 0;
    slice.push_back(segment);
  }
  return slice;
}

const char* InternDevice(std::string_view name) {
  // A list that only grows needs no lock, which a fork could leave held.
  struct Node {
    std::string name;
    const Node* next;
  };
  static std::atomic<const Node*> names = nullptr;
  for (const Node* head = names.load();;) {
    for (const Node* node = head; node != nullptr; node = node->next) {
      if (node->name == name) return node->name.c_str();
    }
    auto added = std::make_unique<Node>(Node{std::string(name), head});
    if (names.compare_exchange_strong(head, added.get())) return added.release()->name.c_str();
  }
}

}  // namespace rdmareg::client
