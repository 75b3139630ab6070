// GPU memory that several processes map: VMM allocations, which live as long as a descriptor does,
// and IPC handles, which live as long as their owner does.
#ifndef RDMAREG_CLIENT_GPU_SHARING_H_
#define RDMAREG_CLIENT_GPU_SHARING_H_

#include <cstdint>
#include <memory>

#include "client/gpu/runtime.h"

namespace rdmareg::client::gpu {

// A VMM allocation, mapped in this process. Destruction unmaps it and does not wait for kernels.
class VmmMapping {
 public:
  // Allocates at least `length` bytes on the context's GPU, writable from there. Not zeroed.
  static Result<std::unique_ptr<VmmMapping>> Create(const Context& context, uint64_t length);
  // Maps the allocation behind a descriptor from Share, which stays the caller's, for the context's
  // GPU. `size` is the creator's size(), and `home` the GPU that holds the memory.
  static Result<std::unique_ptr<VmmMapping>> Import(const Context& context, const Gpu& home,
                                                    int shareable_fd, uint64_t size, bool writable);
  VmmMapping(const VmmMapping&) = delete;
  VmmMapping& operator=(const VmmMapping&) = delete;
  ~VmmMapping();

  // Each of these keeps the memory allocated, in any process and with no GPU runtime.
  Result<PrivateFd> Share() const;
  Result<Dmabuf> Export() const;

  // Sets what a GPU may do with the mapping, or says why that GPU cannot reach it.
  Status Grant(const Gpu& gpu, bool writable);

  const Context& context() const { return context_; }
  Address address() const { return address_; }
  uint64_t size() const { return size_; }

 private:
  VmmMapping(const Context& context, const Gpu& home, uint64_t size, api::Physical physical)
      : context_(context), home_(home), size_(size), physical_(physical) {}

  static Result<std::unique_ptr<VmmMapping>> Map(const Context& context, const Gpu& home,
                                                 uint64_t size, api::Physical physical,
                                                 bool writable);

  const Context context_;
  const Gpu home_;
  const uint64_t size_;
  const api::Physical physical_;
  Address address_ = 0;
  bool mapped_ = false;
};

// A range of an ordinary allocation, for another process on this host.
struct IpcRange {
  static Result<IpcRange> Of(Address start, uint64_t length);

  Gpu gpu;
  api::IpcHandle handle{};  // Of the whole allocation.
  uint64_t offset = 0;      // Of the range in it.
};

// Another process's allocation, always writable. The runtimes refuse a process its own handles.
class IpcMapping {
 public:
  static Result<std::unique_ptr<IpcMapping>> Open(const Context& context,
                                                  const api::IpcHandle& handle);
  IpcMapping(const IpcMapping&) = delete;
  IpcMapping& operator=(const IpcMapping&) = delete;
  ~IpcMapping();

  const Context& context() const { return context_; }
  Address address() const { return address_; }  // Of the whole allocation.

 private:
  IpcMapping(const Context& context, Address address) : context_(context), address_(address) {}

  const Context context_;
  const Address address_;
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_SHARING_H_
