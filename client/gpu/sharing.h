// Memory that is mapped in more than one place: VMM allocations, which live as long as a descriptor
// does, IPC handles, which live as long as their owner does, and host memory that GPUs reach.
#ifndef RDMAREG_CLIENT_GPU_SHARING_H_
#define RDMAREG_CLIENT_GPU_SHARING_H_

#include <cstdint>
#include <memory>
#include <utility>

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

// Keeps host memory pinned and mapped for every GPU of a runtime. It must go before the memory.
class PinnedMemory {
 public:
  template <typename Memory>
  static Result<PinnedMemory> Make(const Context& context, const Memory& memory) {
    RDMAREG_TRY(Call(context, "pin host memory", &api::SharedCalls::HostRegister, memory.data(),
                     memory.size(), api::kRegisterPortable | api::kRegisterMapped));
    return PinnedMemory(context, memory.data());
  }

  PinnedMemory(PinnedMemory&& other) noexcept
      : context_(other.context_), data_(std::exchange(other.data_, nullptr)) {}
  ~PinnedMemory() {
    if (data_ != nullptr) (void)Call(context_, "unpin", &api::SharedCalls::HostUnregister, data_);
  }

  Result<Address> DeviceAddress() const {
    Address address = 0;
    RDMAREG_TRY(Call(context_, "map host memory", &api::SharedCalls::HostDevicePointer, &address,
                     data_, 0));
    return address;
  }

 private:
  PinnedMemory(const Context& context, void* data) : context_(context), data_(data) {}

  Context context_;
  void* data_;
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_SHARING_H_
