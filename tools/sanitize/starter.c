// Preloaded after clang 14's shared TSan, so that Python can run under it.
#include <dlfcn.h>
#include <string.h>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): not our names.
void __tsan_init(void);

// The runtime would otherwise be entered before it is ready.
__attribute__((constructor)) static void Start(void) { __tsan_init(); }

// TSan turns vfork into fork. There the handlers of Python's gRPC start threads, which can deadlock
// in TSan's allocator. No child of a test uses its parent's gRPC, so they are left out.
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void* dso) {
  Dl_info caller;
  if (dso != NULL && dladdr(dso, &caller) != 0 && strstr(caller.dli_fname, "cygrpc") != NULL) {
    return 0;
  }
  __typeof__(&__register_atfork) next = dlsym(RTLD_NEXT, "__register_atfork");
  return next(prepare, parent, child, dso);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
