// The buffers that the program registered by descriptor, remembered for a reconnect.
//
// Each has one duplicate descriptor, however many leases it has. But descriptors are the program's
// to spend: as they run short, the table gives up every duplicate whose original is still open and
// relies on that, and then does without.
#ifndef RDMAREG_CLIENT_MEMORY_DESCRIPTOR_TABLE_H_
#define RDMAREG_CLIENT_MEMORY_DESCRIPTOR_TABLE_H_

#include <compare>
#include <cstdint>
#include <map>
#include <memory>

#include "client/memory/buffer.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

// What a descriptor refers to.
struct OpenFile {
  struct Identity {
    uint64_t device;
    uint64_t inode;
    int mode;
    auto operator<=>(const Identity&) const = default;
  };

  static Result<OpenFile> Of(int fd);

  Identity identity{};
  uint64_t size = 0;
  uint64_t allocated = 0;
};

// Thread-safe. Make it with std::make_shared.
class DescriptorTable : public std::enable_shared_from_this<DescriptorTable> {
 public:
  // `fd` stays the caller's.
  std::shared_ptr<Buffer> Remember(int fd, const OpenFile& file, bool dmabuf);

  // Closes the duplicates, once no reconnect can follow.
  void CloseAll();

 private:
  class Remembered;

  struct Entry {
    std::weak_ptr<Buffer> buffer;
    int original = -1;
    PrivateFd duplicate;
    bool indispensable = false;  // The original has been found closed.
  };

  Result<PrivateFd> Reopen(const OpenFile::Identity& identity);
  void Erase(const OpenFile::Identity& identity);
  void KeepDuplicate(Entry& entry) RDMAREG_REQUIRES(mutex_);
  void Shed() RDMAREG_REQUIRES(mutex_);

  Mutex mutex_;
  std::map<OpenFile::Identity, Entry> entries_ RDMAREG_GUARDED_BY(mutex_);
  bool may_shed_ RDMAREG_GUARDED_BY(mutex_) = false;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_DESCRIPTOR_TABLE_H_
