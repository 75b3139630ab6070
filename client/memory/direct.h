// Direct mode: a client's own verbs contexts, imported from the daemon, and the regions in them.
#ifndef RDMAREG_CLIENT_MEMORY_DIRECT_H_
#define RDMAREG_CLIENT_MEMORY_DIRECT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "client/gpu/span.h"
#include "client/memory/buffer.h"
#include "client/support/mutex.h"
#include "client/wire/connection.h"
#include "rdmareg/transfer.h"

namespace rdmareg::client {

// An imported context and its protection domain.
struct VerbsContext {
  VerbsContext() = default;
  VerbsContext(const VerbsContext&) = delete;
  VerbsContext& operator=(const VerbsContext&) = delete;
  ~VerbsContext();

  const char* device = "";
  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
};

// Thread-safe.
class VerbsContexts {
 public:
  // Imports it on first use, and drops those of earlier connections. The empty name is the default
  // device's.
  Result<std::shared_ptr<VerbsContext>> On(Connection& connection, const std::string& device);
  void CloseAll();

  // For memory without a descriptor, such as the heap or a GPU's under a peer-memory module: a
  // buffer that registers the pointer itself. It must not outlive this object.
  std::shared_ptr<Buffer> InPlace(uintptr_t start, uint64_t length, std::optional<gpu::Span> span);

 private:
  using Table = std::map<std::string, std::shared_ptr<VerbsContext>>;

  Mutex mutex_;
  uint64_t serial_ RDMAREG_GUARDED_BY(mutex_) = 0;  // Of the connection that the table is for.
  Table contexts_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_DIRECT_H_
