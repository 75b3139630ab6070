#ifndef RDMAREG_CLIENT_TRANSFER_COMPLETION_LIST_H_
#define RDMAREG_CLIENT_TRANSFER_COMPLETION_LIST_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include "proto/ring.h"
#include "rdmareg/transfer.h"

namespace rdmareg::client {

// The completions that the program has yet to take, oldest first. A search by tag indexes those
// that it passes, so none is passed twice, and a program that only polls pays for no index.
class CompletionList {
 public:
  bool empty() const { return indexed_.empty() && fresh_.empty(); }

  void Add(const rdmareg_completion& completion) {
    if (spare_.empty()) spare_.emplace_back();
    spare_.front() = completion;
    fresh_.splice(fresh_.end(), spare_, spare_.begin());
  }

  // There must be one.
  rdmareg_completion TakeOldest() {
    if (indexed_.empty()) return Remove(fresh_, fresh_.begin());
    return *Take(indexed_.front().endpoint, indexed_.front().tag);
  }

  // The oldest with this tag.
  std::optional<rdmareg_completion> Take(uint64_t endpoint, uint64_t tag) {
    const Key key(endpoint, tag);
    if (const auto found = index_.lower_bound(key); found != index_.end() && found->first == key) {
      return Remove(indexed_, index_.extract(found).mapped());
    }
    while (!fresh_.empty()) {
      const auto next = fresh_.begin();
      if (Key(next->endpoint, next->tag) == key) return Remove(fresh_, next);
      index_.emplace(Key(next->endpoint, next->tag), next);
      indexed_.splice(indexed_.end(), fresh_, next);
    }
    return std::nullopt;
  }

 private:
  using Key = std::pair<uint64_t, uint64_t>;
  using List = std::list<rdmareg_completion>;

  rdmareg_completion Remove(List& list, List::iterator place) {
    const rdmareg_completion completion = *place;
    spare_.splice(spare_.begin(), list, place);
    if (spare_.size() > proto::kMaxRingEntries) spare_.pop_back();
    return completion;
  }

  List indexed_;  // All are older than those in `fresh_`.
  List fresh_;
  List spare_;                                // Nodes to reuse.
  std::multimap<Key, List::iterator> index_;  // Equal keys stay in the order of their insertion.
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_COMPLETION_LIST_H_
