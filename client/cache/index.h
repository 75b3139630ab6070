// Finds registrations by address, in a time that does not depend on how many there are. Not
// thread-safe.
//
// An exact registration is hashed by its bounds. One that covers its buffer is hashed by the cells
// that it touches, in a grid of the least power of two that is no shorter than it: that is at most
// two cells, each shared with at most two other buffers. A search tries each size of grid in use.
#ifndef RDMAREG_CLIENT_CACHE_INDEX_H_
#define RDMAREG_CLIENT_CACHE_INDEX_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "base/mapping.h"
#include "client/cache/registration.h"

namespace rdmareg::client {

// A copy of all that a hit needs of a registration. Among many registrations, following the pointer
// would be a second trip to main memory, and the first is most of a hit's time.
struct alignas(64) IndexEntry {
  // Whether the keys are of the kind asked for, wherever they reach.
  [[gnu::always_inline]] bool Suits(const Query& query) const {
    if (relaxed != ((query.flags & RDMAREG_RELAXED_ORDERING) != 0)) return false;
    const Access wanted = WithImplied(query.access);
    if ((query.flags & RDMAREG_LOCAL_WRITE_IF_POSSIBLE) == 0) {
      if (access != wanted) return false;
    } else if (access != (wanted | kLocalWrite) && (access != wanted || !writes_if_possible)) {
      return false;
    }
    return query.devices.empty() ? !names_devices : registration->IsOn(query.devices);
  }

  Registration* registration;  // NULL in an empty place.
  uintptr_t start;
  uint64_t length;
  SoleSegment segment;
  uint32_t slot;
  uint8_t access;
  bool relaxed : 1;
  bool writes_if_possible : 1;
  bool names_devices : 1;
  bool kept : 1;
  bool checked : 1;
  enum Key : uint8_t { kBounds, kFirstCell, kLastCell } key;
};

class Index {
 public:
  Index() { Resize(kInitialPlaces); }

  // Between the two, the registration's bounds, `exact` and `whole` must not change.
  void Insert(Registration& registration);
  void Erase(Registration& registration);

  // The result is valid until the next change.
  [[gnu::always_inline]] const IndexEntry* Find(const Query& query) const {
    if (!WantsExact(query.access, query.flags)) {
      for (uint64_t grids = grids_ & (~uint64_t{0} << GridOf(query.length)); grids != 0;
           grids &= grids - 1) {
        size_t i = PlaceOfCell(query.start, std::countr_zero(grids));
        for (; places_[i].registration != nullptr; i = After(i)) {
          const IndexEntry& entry = places_[i];
          if (query.length <= entry.length &&
              query.start - entry.start <= entry.length - query.length &&
              entry.key != IndexEntry::kBounds && entry.Suits(query)) {
            return &entry;
          }
        }
      }
    }
    for (size_t i = Place(query.start, query.length); places_[i].registration != nullptr;
         i = After(i)) {
      const IndexEntry& entry = places_[i];
      if (entry.start == query.start && entry.length == query.length &&
          entry.key == IndexEntry::kBounds && entry.Suits(query)) {
        return &entry;
      }
    }
    return nullptr;
  }

 private:
  static constexpr int kGrids = 64;
  static constexpr size_t kInitialPlaces = 128;

  static int GridOf(uint64_t length) {
    return std::min(static_cast<int>(std::bit_width(length - 1)), kGrids - 1);
  }

  // The table probes linearly.
  size_t Place(uint64_t first, uint64_t second) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const uint64_t mixed = (first + std::rotl(second, 40)) * kGoldenRatio;
    return (((mixed ^ (mixed >> 32)) * kGoldenRatio) >> 32) & mask_;
  }
  size_t PlaceOfCell(uint64_t address, int grid) const { return Place(address >> grid, grid); }
  size_t PlaceOf(const IndexEntry& entry) const;
  size_t After(size_t place) const { return (place + 1) & mask_; }

  template <typename Visit>
  static void ForEachEntry(Registration& registration, Visit visit);
  void Put(const IndexEntry& entry);
  void Take(const IndexEntry& entry);
  void Resize(size_t places);

  IndexEntry* places_ = nullptr;
  size_t mask_ = 0;
  uint64_t grids_ = 0;  // A bit for each size in use.
  size_t count_ = 0;
  Mapping memory_;
  std::array<uint32_t, kGrids> count_in_grid_{};
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_INDEX_H_
