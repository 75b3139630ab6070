// Finds the buffer behind a pointer, and chooses its path: a dma-buf if its GPU and the NIC allow,
// the pointer itself in direct mode, or else a staging copy.
#ifndef RDMAREG_CLIENT_MEMORY_RESOLVER_H_
#define RDMAREG_CLIENT_MEMORY_RESOLVER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "client/memory/buffer.h"
#include "client/memory/device_buffer.h"
#include "client/memory/direct.h"
#include "client/memory/staging_memory.h"
#include "client/memory/staging_overlaps.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

// Overlapping items of one batch. Those that are staged share one copy, which the first makes.
struct StagingGroup {
  uintptr_t start;
  uintptr_t end;
  std::shared_ptr<StagingMemory> memory;
};

// One for each client. Thread-safe.
class Resolver {
 public:
  struct Pointer {
    Connection& connection;
    uintptr_t start;
    uint64_t length;
    const RegisterOptions& options;
    StagingGroup* group = nullptr;
    std::optional<gpu::Span> span;  // Resolve fills it in, if a GPU runtime knows the memory.
  };

  // A new buffer for the range: at best the whole allocation around it. If the NIC then refuses
  // that buffer, call it again with the `refusal` and the path last `tried`, for another path or a
  // better explanation. After a shortage it tries a narrower export, unless this call is the
  // `last`.
  Result<std::shared_ptr<Buffer>> Resolve(Pointer pointer, const Status& refusal, Path tried,
                                          bool last);

  // The buffers that can be found by address, so that a miss in a known allocation needs no second
  // export. They are not kept alive. A new one supersedes any that start within it.
  std::shared_ptr<Buffer> Find(uintptr_t address);
  void Insert(const std::shared_ptr<Buffer>& buffer);
  void Erase(const std::shared_ptr<Buffer>& buffer);

  Exporter& exporter() { return exporter_; }
  VerbsContexts& verbs() { return verbs_; }

 private:
  using Resolved = Result<std::shared_ptr<Buffer>>;

  static constexpr size_t kFirstSweep = 64;

  Resolved FirstPath(const Pointer& pointer);
  Resolved NextPath(const Pointer& pointer, const Status& refusal, Path tried, bool last);
  // For memory that has no descriptor that the NIC takes.
  Resolved InPlaceOrStage(const Pointer& pointer, std::string why, const char* remedy);
  Resolved Stage(const Pointer& pointer, std::string why, const char* remedy);
  Result<std::shared_ptr<StagingMemory>> StagingMemoryFor(
      const Pointer& pointer, const std::optional<gpu::Context>& copier);

  Exporter exporter_;
  VerbsContexts verbs_;
  SlabAllocator slabs_;
  const std::shared_ptr<StagingOverlaps> overlaps_ = std::make_shared<StagingOverlaps>();

  Mutex mutex_;
  std::map<uintptr_t, std::weak_ptr<Buffer>> buffers_ RDMAREG_GUARDED_BY(mutex_);
  size_t sweep_at_ RDMAREG_GUARDED_BY(mutex_) = kFirstSweep;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_RESOLVER_H_
