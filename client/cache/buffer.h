// Memory that can be registered. Each kind is a subclass, which carries whatever must live as long
// as the registrations do: a GPU export, a staging twin, a name's mapping.
#ifndef RDMAREG_CLIENT_CACHE_BUFFER_H_
#define RDMAREG_CLIENT_CACHE_BUFFER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "client/cache/keys.h"
#include "client/cache/request.h"
#include "client/support/fork.h"
#include "client/support/status.h"

namespace rdmareg::client {

class Client;

enum class Path : uint32_t {
  kDmabuf = RDMAREG_PATH_DMABUF,
  kMemfd = RDMAREG_PATH_MEMFD,
  kStaged = RDMAREG_PATH_STAGED,
  kInPlace = RDMAREG_PATH_IN_PLACE,
};

// Its fields are set before a client first sees it and never change. Any thread may call its
// methods or destroy it, always outside the client's locks.
class Buffer {
 public:
  // Whether a later registration may find this buffer by its address.
  enum class Lookup {
    kNever,    // We cannot tell when its address is reused. Only the range asked for is registered.
    kTrusted,  // The buffer owns the address range, so it cannot be reused.
    kChecked,  // StillMapped decides, at every hit.
  };

  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  // The dma-buf or memfd for the daemon, or -1 if there is none. It stays the buffer's.
  virtual int fd() const = 0;

  // Whether these addresses, which are within the buffer, still hold the same allocation.
  virtual bool StillMapped(uintptr_t start, uint64_t length) const { return true; }

  // With Path::kInPlace, this registers a range in place of the daemon.
  virtual Result<Keys> RegisterInPlace(Client& client, uint64_t offset, uint64_t length,
                                       const Request& request) {
    return Fail(Reason::kInternal, "this memory cannot be registered in place");
  }

  // The last lease of one of its registrations is going, and the program may then free the memory.
  virtual void OnRelease() {}

  // The host memory that the buffer has mapped at `address`, if any.
  virtual const SharedMemory* memory() const { return nullptr; }

  bool Contains(uintptr_t start, uint64_t length) const {
    return start >= address && length <= size && start - address <= size - length;
  }

  uintptr_t address = 0;  // Of its first byte as the program sees it; 0 for a bare descriptor.
  uint64_t size = 0;
  uint64_t fd_offset = 0;  // Of its first byte in the descriptor.
  Lookup lookup = Lookup::kNever;
  Path path = Path::kMemfd;
  bool read_only =
      false;         // Local write is not added "if possible", whatever the descriptor allows.
  std::string why;   // Why it takes that path.
  std::string near;  // The PCI address of its GPU.
};

// Host memory that the library has mapped.
class HostBuffer : public Buffer {
 public:
  explicit HostBuffer(SharedMemory memory) : memory_(std::move(memory)) {
    address = reinterpret_cast<uintptr_t>(memory_.data());
    size = memory_.size();
    lookup = Lookup::kTrusted;
    read_only = !memory_.writable();
    why = "host memory in a memfd that the library mapped";
  }

  int fd() const override { return memory_.fd(); }
  const SharedMemory* memory() const override { return &memory_; }

 private:
  SharedMemory memory_;
};

// Finds the buffer behind a range that is in none that the client knows: at best the whole
// allocation around it. If the NIC then refuses that buffer, even after kept leases were dropped,
// this is called again with the `refusal` and the path last `tried`, to offer another path or a
// better explanation.
Result<std::shared_ptr<Buffer>> ResolvePointer(Client& client, uintptr_t start, uint64_t length,
                                               const Request& request, const Status& refusal,
                                               Path tried);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_BUFFER_H_
