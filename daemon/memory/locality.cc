#include "daemon/memory/locality.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/mapping.h"

namespace rdmareg {

int NumaNodeOfPage(const Source& memfd, uint64_t offset) {
  if (offset >= memfd.size) return -1;
  const Mapping page =
      Mapping::Map(memfd.fd, offset - offset % memfd.page_size, memfd.page_size, PROT_READ);
  if (!page) return -1;
  int node = -1;
  syscall(SYS_get_mempolicy, &node, nullptr, 0, page.data(), MPOL_F_NODE | MPOL_F_ADDR);
  return node;
}

}  // namespace rdmareg
