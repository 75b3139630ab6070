#include "client/gpu/library.h"

#include <link.h>

#include <string>

namespace rdmareg::client::gpu {

std::optional<Library> Library::Loaded(std::string_view stem) {
  // RTLD_NOLOAD alone would search the disk, on every registration of a process with no GPU.
  struct Search {
    std::string_view stem;
    std::string path;
  } search{stem};
  const auto visit = [](dl_phdr_info* object, size_t, void* context) {
    auto& [stem, path] = *static_cast<Search*>(context);
    const std::string_view name = object->dlpi_name;
    if (!name.substr(name.rfind('/') + 1).starts_with(stem)) return 0;
    path = name;
    return 1;
  };
  if (dl_iterate_phdr(visit, &search) == 0) return std::nullopt;
  void* const handle = dlopen(search.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? std::optional(Library(handle)) : std::nullopt;
}

Result<Library> Library::Load(std::initializer_list<const char*> names) {
  Status failure;
  for (const char* name : names) {
    if (void* const handle = dlopen(name, RTLD_LAZY)) return Library(handle);
    failure.Update(Status(Reason::kGpu, dlerror()));
  }
  return failure;
}

}  // namespace rdmareg::client::gpu
