// Memory that can be registered. Each kind is a subclass, which carries whatever must live as long
// as the registrations do: a GPU export, a staging copy, a name's mapping.
#ifndef RDMAREG_CLIENT_MEMORY_BUFFER_H_
#define RDMAREG_CLIENT_MEMORY_BUFFER_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "client/gpu/runtime.h"
#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "client/wire/keys.h"
#include "client/wire/registry.h"

namespace rdmareg::client {

using Range = rdmareg_range;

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

  // A duplicate of it, for a reconnect.
  virtual Result<PrivateFd> Duplicate() const { return PrivateFd::Duplicate(fd()); }

  // Whether these addresses, which are within the buffer, still hold the same allocation.
  virtual bool StillMapped(uintptr_t start, uint64_t length) const { return true; }
  // Fails as stale if the program has unmapped these bytes, or put other memory in their place.
  Status CheckMapped(uint64_t offset, uint64_t length) const {
    if (!remappable || StillMapped(address + offset, length)) return {};
    return Fail(
        Reason::kStale,
        "the GPU memory at %p has been unmapped since it was registered, and the keys reach "
        "its old pages; release the lease and register the memory again",
        gpu::AsPointer(address + offset));
  }

  // With Path::kInPlace, this registers a range in place of the daemon.
  virtual Result<Keys> RegisterInPlace(Connection& connection, uint64_t offset, uint64_t length,
                                       const RegisterOptions& options) {
    return Fail(Reason::kInternal, "this memory cannot be registered in place");
  }

  // Bring the program's memory and what the keys reach into agreement, around a peer's access.
  virtual Status SyncToPeer(std::span<const Range> ranges, Deadline deadline) { return {}; }
  virtual Status SyncFromPeer(std::span<const Range> ranges, Deadline deadline) { return {}; }

  // The program may now free the memory, so the library must not touch it again.
  virtual void Invalidate() {}

  // The host memory that the buffer has mapped at `address`, if any.
  virtual const SharedMemory* memory() const { return nullptr; }

  RegisterItem ItemFor(int descriptor, uint64_t offset, uint64_t length,
                       const RegisterOptions& options) const {
    const bool staged = path == Path::kStaged;
    // Nothing could flush a NIC's relaxed writes to an AMD GPU.
    const bool strict = path == Path::kDmabuf &&
                        (context ? context->runtime().vendor() == gpu::Vendor::kHip : may_be_amd);
    return {descriptor,   fd_offset + offset, length, &options,
            near.c_str(), read_only,          strict, staged};
  }

  bool Contains(uintptr_t start, uint64_t length) const {
    return start >= address && length <= size && start - address <= size - length;
  }

  uintptr_t address = 0;  // Of its first byte as the program sees it; 0 for a bare descriptor.
  uint64_t size = 0;
  uint64_t fd_offset = 0;  // Of its first byte in the descriptor.
  Lookup lookup = Lookup::kNever;
  Path path = Path::kMemfd;
  // Local write is not added "if possible", whatever the descriptor allows.
  bool read_only = false;
  bool remappable = false;  // The program can unmap it and keep its addresses, as VMM allows.
  bool may_be_amd = false;  // Nobody has said whose dma-buf it is, or asked for relaxed ordering.
  std::string why;          // Why it takes that path.
  std::string near;         // The PCI address of its GPU.
  std::optional<gpu::Context> context;  // In which the memory is used, if a GPU runtime knows it.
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

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_BUFFER_H_
