// qemu-user refuses set_robust_list, by which the kernel tells clients that the daemon has died.
// Between arm64 and x86-64 the call needs no translation, since threads, addresses and the list's
// layout are the same on both sides. So this is preloaded into both the daemon and QEMU. The first
// disguises the call as an mlock of the list's head, which QEMU passes on, and the second makes it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/futex.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __aarch64__

long syscall(long number, ...) {
  long a[6];
  va_list list;
  va_start(list, number);
  for (int i = 0; i < 6; ++i) a[i] = va_arg(list, long);
  va_end(list);
  long (*const real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
  return real(number == SYS_set_robust_list ? SYS_mlock : number, a[0], a[1], a[2], a[3], a[4],
              a[5]);
}

#else

int mlock(const void* address, size_t length) {
  const long number = length == sizeof(struct robust_list_head) ? SYS_set_robust_list : SYS_mlock;
  return (int)syscall(number, address, length);
}

#endif
