// Staging: memory that the NIC cannot reach gets a twin in a memfd, and the keys are the twin's.
#ifndef RDMAREG_CLIENT_GPU_TWIN_H_
#define RDMAREG_CLIENT_GPU_TWIN_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <span>
#include <string>

#include "client/cache/buffer.h"
#include "client/gpu/span.h"
#include "client/support/deadline.h"

namespace rdmareg::client::gpu {

// Thread-safe. Its address and size are those of the program's memory, the original.
class Twin final : public Buffer {
 public:
  enum class Direction { kIntoTwin, kOutOfTwin };

  struct Range {
    uint64_t offset;
    uint64_t length;
  };

  // `span` is what a GPU runtime knows of the range, and nullopt for ordinary host memory.
  static Result<std::shared_ptr<Twin>> Make(Client& client, uintptr_t start, uint64_t length,
                                            std::optional<Span> span, const Request& request,
                                            std::string why);
  // The buffer as a twin, or NULL.
  static Twin* Of(Buffer& buffer) {
    return buffer.path == Path::kStaged ? dynamic_cast<Twin*>(&buffer) : nullptr;
  }

  ~Twin() override;

  // Why a copy fails once the lease has gone.
  static Status Released();

  int fd() const override;
  // Waits for the copies under way, and refuses later ones.
  void OnRelease() override;
  std::optional<Context> context() const;
  bool copied_by_gpu() const;

  // Has finished on return, unless it timed out: then the GPU may go on copying.
  Status Copy(Direction direction, std::span<const Range> ranges, Deadline deadline);
  // Waits for such a copy. The NIC must not be given the twin before.
  Status Settle(Deadline deadline);

 private:
  struct Storage;

  Twin(std::optional<Span> span, std::unique_ptr<Storage> storage);

  // Frees `storage` once no copy can touch it, and whatever was retired earlier and now can be.
  static void Retire(std::unique_ptr<Storage> storage);

  const std::optional<Span> span_;
  std::unique_ptr<Storage> storage_;
  std::atomic<bool> unsettled_ = false;
  std::atomic<bool> released_ = false;
  std::shared_mutex copying_;  // Each copy shares it.
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_TWIN_H_
