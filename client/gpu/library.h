// A vendor's shared library. It is never unloaded, since its threads and our pointers live on.
#ifndef RDMAREG_CLIENT_GPU_LIBRARY_H_
#define RDMAREG_CLIENT_GPU_LIBRARY_H_

#include <dlfcn.h>

#include <initializer_list>
#include <optional>
#include <string_view>
#include <type_traits>

#include "client/gpu/vendor_api.h"
#include "client/support/status.h"

namespace rdmareg::client::gpu {

class Library {
 public:
  // The copy that the process has loaded, from whatever folder: frameworks bring their own.
  static std::optional<Library> Loaded(std::string_view stem);
  // Loads the first of `names` that the dynamic linker finds.
  static Result<Library> Load(std::initializer_list<const char*> names);

  // Looks in the library and in those it depends on. A call that is missing answers kMissingCall.
  template <typename R, typename... Arguments>
  void Bind(R (*&call)(Arguments...), const char* symbol) const {
    call = reinterpret_cast<R (*)(Arguments...)>(dlsym(handle_, symbol));
    if (call != nullptr) return;
    call = [](Arguments...) -> R {
      if constexpr (std::is_pointer_v<R>) {
        return nullptr;
      } else {
        return api::kMissingCall;
      }
    };
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_LIBRARY_H_
