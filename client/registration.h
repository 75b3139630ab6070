// Registers a batch of ranges: from the cache where it can, and the rest in few round trips.
#ifndef RDMAREG_CLIENT_REGISTRATION_H_
#define RDMAREG_CLIENT_REGISTRATION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "client/cache/claim.h"
#include "client/client.h"

namespace rdmareg::client {

// A range to register: of `buffer` if that is set, else at `address`, else of `fd`.
struct Item {
  std::shared_ptr<Buffer> buffer;
  uintptr_t address = 0;
  int fd = -1;
  uint64_t offset = 0;
  uint64_t length = 0;
  const Request* request = nullptr;

  Result<Lease*> result = Status();
};

class Registration {
 public:
  // Fills in each item's result.
  static void Run(Client& client, std::span<Item> items);
  static Result<Lease*> RunOne(Client& client, Item item);

  // The cache's answer once it has caught up with the daemon, or NULL.
  static Result<Lease*> FindCurrent(Client& client, const Item& item);
  // A grant of `keys`, which cover `buffer` from `offset` on.
  static std::shared_ptr<Grant> MakeGrant(Client& client, std::shared_ptr<Buffer> buffer,
                                          uint64_t offset, std::shared_ptr<const Keys> keys,
                                          const Request& request);
  // Lets addresses in the buffer of `lease` be found until that lease is released.
  static void Own(Lease& lease);

 private:
  // An item that missed the cache.
  struct Miss {
    Item* item = nullptr;
    Status refusal;  // The daemon's, of the last attempt.
    bool second_path = false;
    Status first_refusal;  // Why it needs one.

    // These belong to one attempt.
    std::shared_ptr<Buffer> buffer;
    OpenFile file;
    uint64_t offset = 0;        // Of the item in the buffer.
    uint64_t grant_offset = 0;  // What to register.
    uint64_t grant_length = 0;
    const Miss* leader = nullptr;  // An earlier one, whose grant serves this one too.
  };

  Registration(Client& client, std::shared_ptr<Connection> connection)
      : client_(client), connection_(std::move(connection)) {}

  void Attempt(std::span<Miss* const> misses);
  Status LocatePointer(Miss& miss);
  Status LocateDescriptor(Miss& miss);
  Status AllocatePagesOf(const Miss& miss);
  void Settle(Miss& miss, Result<Keys> keys);

  Client& client_;
  const std::shared_ptr<Connection> connection_;
  std::unordered_map<const Buffer*, std::vector<const Miss*>> leaders_;
  // What the driver described during this attempt, and so need not confirm for each item.
  std::unordered_set<std::shared_ptr<Buffer>> resolved_;
  uint64_t bytes_allocated_ = 0;
  std::optional<uint64_t> bytes_left_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_REGISTRATION_H_
