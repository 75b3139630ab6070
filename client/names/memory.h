// The memory behind a name's parts, as its creator makes it and as an opener maps it.
#ifndef RDMAREG_CLIENT_NAMES_MEMORY_H_
#define RDMAREG_CLIENT_NAMES_MEMORY_H_

#include <memory>
#include <optional>
#include <string>

#include "client/cache/buffer.h"
#include "client/gpu/vendor_api.h"
#include "client/names/view.h"
#include "client/wire/message.h"

namespace rdmareg::client::names {

// Every buffer made here is one of these too. It is set before a lease on the buffer exists.
class Named {
 public:
  // Null for other memory.
  static Named* Of(Buffer& buffer) { return dynamic_cast<Named*>(&buffer); }

  // `grant` has a name, and a part of it.
  void Set(Reply<Rdmareg__V1__NameGrant> grant) {
    grant_ = std::move(grant);
    view_.emplace(*grant_->name);
  }
  const rdmareg_name_info& info() const { return *view_; }
  const Rdmareg__V1__Name& name() const { return *grant_->name; }
  uint32_t part() const { return grant_->part; }

 protected:
  ~Named() = default;

 private:
  Reply<Rdmareg__V1__NameGrant> grant_;
  std::optional<View> view_;
};

// New memory, and what the daemon must be told of it.
struct NewPart {
  // In host memory if `gpu` is NULL.
  static Result<NewPart> Allocate(uint64_t length, const char* gpu);
  static Result<NewPart> ShareByIpc(Client& client, const void* pointer, uint64_t length);

  // It points into this object.
  Rdmareg__V1__NamePart Describe();

  std::shared_ptr<Buffer> buffer;
  uint64_t length = 0;
  std::string gpu;
  PrivateFd shareable;
  std::optional<gpu::api::IpcHandle> ipc_handle;
  uint64_t ipc_offset = 0;
};

// Maps a part from the daemon's descriptors. `user` is the GPU that is to reach it; NULL means its
// own.
Result<std::shared_ptr<Buffer>> MapPart(const Rdmareg__V1__NamePart& part, PrivateFd buffer,
                                        const PrivateFd& shareable, bool writable,
                                        const char* user);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_MEMORY_H_
