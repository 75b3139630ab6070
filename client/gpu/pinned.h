#ifndef RDMAREG_CLIENT_GPU_PINNED_H_
#define RDMAREG_CLIENT_GPU_PINNED_H_

#include <utility>

#include "client/gpu/runtime.h"

namespace rdmareg::client::gpu {

// Keeps host memory pinned and mapped for every GPU of a runtime. It must go before the memory.
class Pin {
 public:
  template <typename Memory>
  static Result<Pin> Make(const Context& context, const Memory& memory) {
    RDMAREG_TRY(Call(context, "pin host memory", &api::SharedCalls::HostRegister, memory.data(),
                     memory.size(), api::kRegisterPortable | api::kRegisterMapped));
    return Pin(context, memory.data());
  }

  Pin(Pin&& other) noexcept
      : context_(other.context_), data_(std::exchange(other.data_, nullptr)) {}
  ~Pin() {
    if (data_ != nullptr) (void)Call(context_, "unpin", &api::SharedCalls::HostUnregister, data_);
  }

  Result<Address> DeviceAddress() const {
    Address address = 0;
    RDMAREG_TRY(Call(context_, "map host memory", &api::SharedCalls::HostDevicePointer, &address,
                     data_, 0));
    return address;
  }

 private:
  Pin(const Context& context, void* data) : context_(context), data_(data) {}

  Context context_;
  void* data_;
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_PINNED_H_
