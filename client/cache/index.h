// Finds grants by address, in a time that does not depend on how many there are. Not thread-safe.
//
// An exact grant is hashed by its bounds. One that covers its buffer is hashed by the cells that it
// touches, in a grid of the least power of two that is no shorter than it: that is at most two
// cells, each shared with at most two other buffers. A search tries each size of grid in use.
#ifndef RDMAREG_CLIENT_CACHE_INDEX_H_
#define RDMAREG_CLIENT_CACHE_INDEX_H_

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "client/cache/grant.h"

namespace rdmareg::client {

// A hash table with linear probing, which allows several entries under one hash.
class GrantTable {
 public:
  void Insert(uint32_t hash, Grant* grant);
  void Erase(uint32_t hash, const Grant* grant);

  template <typename Accept>
  Grant* Find(uint32_t hash, Accept accept) const {
    for (uint32_t i = hash & mask_; entries_[i].grant != nullptr; i = (i + 1) & mask_) {
      if (entries_[i].hash == hash && accept(*entries_[i].grant)) return entries_[i].grant;
    }
    return nullptr;
  }

 private:
  struct Entry {
    Grant* grant = nullptr;
    uint32_t hash = 0;
  };

  void Place(Entry entry);

  std::vector<Entry> entries_ = std::vector<Entry>(1);
  uint32_t mask_ = 0;
  size_t count_ = 0;
};

class Index {
 public:
  void Insert(Grant& grant);
  void Erase(const Grant& grant);

  Grant* Find(const Query& query) const {
    if (!WantsExact(query.access, query.flags)) {
      const auto contains = [&](const Grant& grant) {
        return query.length <= grant.length &&
               query.start - grant.start <= grant.length - query.length && grant.Suits(query);
      };
      for (uint64_t grids = grids_ & (~uint64_t{0} << GridOf(query.length)); grids != 0;
           grids &= grids - 1) {
        const int grid = std::countr_zero(grids);
        if (Grant* grant = by_cell_.Find(CellHash(query.start, grid), contains)) return grant;
      }
    }
    return by_bounds_.Find(Hash(query.start, query.length), [&](const Grant& grant) {
      return grant.start == query.start && grant.length == query.length && grant.Suits(query);
    });
  }

 private:
  static constexpr int kGrids = 64;

  static uint32_t Hash(uint64_t first, uint64_t second) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const uint64_t mixed = (first + std::rotl(second, 40)) * kGoldenRatio;
    return static_cast<uint32_t>(((mixed ^ (mixed >> 32)) * kGoldenRatio) >> 32);
  }
  static int GridOf(uint64_t length) {
    return std::min(static_cast<int>(std::bit_width(length - 1)), kGrids - 1);
  }
  static uint32_t CellHash(uint64_t address, int grid) { return Hash(address >> grid, grid); }

  template <typename Visit>
  static void ForEachCell(const Grant& grant, Visit visit);

  GrantTable by_bounds_;
  GrantTable by_cell_;
  uint64_t grids_ = 0;  // A bit for each size in use.
  std::array<uint32_t, kGrids> grants_in_grid_{};
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_INDEX_H_
