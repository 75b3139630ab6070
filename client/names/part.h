// The memory behind a name's parts, as its creator makes it and as an opener maps it.
#ifndef RDMAREG_CLIENT_NAMES_PART_H_
#define RDMAREG_CLIENT_NAMES_PART_H_

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/memory/buffer.h"
#include "client/session/client.h"
#include "client/wire/names.h"
#include "rdmareg/names.h"

namespace rdmareg::client::names {

// A name as the C ABI shows it. It owns all that the C struct points to.
class NameView : public rdmareg_name_info {
 public:
  explicit NameView(NameInfo given);
  NameView(const NameView&) = delete;
  NameView& operator=(const NameView&) = delete;

  const NameInfo& info() const { return info_; }

 private:
  const NameInfo info_;
  std::vector<rdmareg_name_part> parts_;
  std::vector<const rdmareg_name_part*> part_pointers_;
  std::vector<const char*> devices_;
};

// A name's state file, once it has been fetched. Thread-safe.
class StateFileSlot {
 public:
  std::shared_ptr<const PrivateFd> Get() const {
    const MutexLock lock(mutex_);
    return file_;
  }
  std::shared_ptr<const PrivateFd> Set(PrivateFd file) {
    auto made = std::make_shared<const PrivateFd>(std::move(file));
    const MutexLock lock(mutex_);
    if (file_ == nullptr) file_ = made;
    return file_;
  }

 private:
  mutable Mutex mutex_;
  std::shared_ptr<const PrivateFd> file_ RDMAREG_GUARDED_BY(mutex_);
};

// Every buffer made here is one of these too. It is filled in before a lease on the buffer exists.
struct Named {
  // Null for other memory.
  static Named* Of(Buffer& buffer) { return dynamic_cast<Named*>(&buffer); }

  std::optional<NameView> view;
  uint32_t part = 0;
  mutable StateFileSlot state_file;
};

// New memory, and what the daemon must be told of it.
struct NewPart {
  // In host memory if `gpu` is NULL.
  static Result<NewPart> Allocate(uint64_t length, const char* gpu);
  static Result<NewPart> ShareByIpc(Client& client, const void* pointer, uint64_t length);

  std::vector<int> fds() const;

  std::shared_ptr<Buffer> buffer;
  NamePart description;
  PrivateFd shareable;
};

// Maps the part that `lease` is on, and takes its descriptor. `user` is the GPU that is to reach
// it; NULL means its own.
Result<std::shared_ptr<Buffer>> MapPart(NameLease& lease, bool writable, const char* user);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_PART_H_
