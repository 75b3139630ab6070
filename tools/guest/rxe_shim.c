// Preloaded into every process of the test guest, this supplies the verbs that rxe's provider
// lacks and mlx5's has: registering a dma-buf, and importing another process's context and PD.
//
// It does not link libibverbs, which would then be loaded into programs that must not need it.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&(name)))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

// From the interface between libibverbs and its providers, whose header is not installed.
struct verbs_mr {
  struct ibv_mr mr;
  int type;
  int access;
};
int ibv_cmd_reg_dmabuf_mr(struct ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                          int access, struct verbs_mr* region);

struct ibv_mr* ibv_reg_dmabuf_mr(struct ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access) {
  // Looked up once, as benchmarks time this call.
  static __typeof__(&ibv_cmd_reg_dmabuf_mr) _Atomic command;
  if (!command) command = REAL(ibv_cmd_reg_dmabuf_mr);

  struct verbs_mr* region = calloc(1, sizeof(*region));  // The provider frees it.
  if (!region) return NULL;
  const int error = command(pd, offset, length, iova, fd, access, region);
  if (error) {
    free(region);
    errno = error;
    return NULL;
  }
  return &region->mr;
}

static struct ibv_context* open_device_of(int cmd_fd) {
  struct stat node;
  if (fstat(cmd_fd, &node) != 0) return NULL;
  char path[64];
  snprintf(path, sizeof(path), "/sys/dev/char/%u:%u/ibdev", major(node.st_rdev),
           minor(node.st_rdev));
  char name[IBV_SYSFS_NAME_MAX] = "";
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file >= 0) {
    if (read(file, name, sizeof(name) - 1) > 0) name[strcspn(name, "\n")] = '\0';
    close(file);
  }

  struct ibv_device** devices = REAL(ibv_get_device_list)(NULL);
  if (!devices) return NULL;
  struct ibv_device** device = devices;
  while (*device && strcmp((*device)->name, name) != 0) ++device;
  struct ibv_context* context = *device ? REAL(ibv_open_device)(*device) : NULL;
  const int error = *device ? errno : ENODEV;
  REAL(ibv_free_device_list)(devices);
  errno = error;
  return context;
}

// rxe rings its send doorbell with write(), which the kernel takes only from the process that
// opened the context. Importers are meant to send such commands through an ioctl.
ssize_t write(int fd, const void* bytes, size_t size) {
  const ssize_t written = syscall(SYS_write, fd, bytes, size);
  const struct ib_uverbs_cmd_hdr* header = bytes;
  const struct ib_uverbs_post_send* post = (const void*)(header + 1);
  if (written >= 0 || errno != EACCES || size != sizeof(*header) + sizeof(*post) ||
      header->command != IB_USER_VERBS_CMD_POST_SEND) {
    return written;
  }
  const struct ib_uverbs_attr attributes[] = {
      {.attr_id = UVERBS_ATTR_WRITE_CMD, .len = sizeof(uint64_t), .data = header->command},
      {.attr_id = UVERBS_ATTR_CORE_IN, .len = sizeof(*post), .data = (uintptr_t)post},
      {.attr_id = UVERBS_ATTR_CORE_OUT, .len = header->out_words * 4, .data = post->response},
  };
  union {
    struct ib_uverbs_ioctl_hdr head;
    char room[sizeof(struct ib_uverbs_ioctl_hdr) + sizeof(attributes)];
  } call = {.head = {.length = sizeof(call),
                     .object_id = UVERBS_OBJECT_DEVICE,
                     .method_id = UVERBS_METHOD_INVOKE_WRITE,
                     .num_attrs = sizeof(attributes) / sizeof(*attributes),
                     .driver_id = RDMA_DRIVER_RXE}};
  memcpy(call.room + sizeof(call.head), attributes, sizeof(attributes));
  return ioctl(fd, RDMA_VERBS_IOCTL, &call) == 0 ? (ssize_t)size : -1;
}

// rxe keeps nothing of the kernel's context in user space, so a fresh one can swap descriptors.
struct ibv_context* ibv_import_device(int cmd_fd) {
  struct ibv_context* context = open_device_of(cmd_fd);
  if (!context) return NULL;
  close(context->async_fd);
  close(context->cmd_fd);
  context->async_fd = -1;
  context->cmd_fd = cmd_fd;
  return context;
}

struct ibv_pd* ibv_import_pd(struct ibv_context* context, uint32_t pd_handle) {
  struct ibv_pd* pd = malloc(sizeof(*pd));
  if (pd) *pd = (struct ibv_pd){.context = context, .handle = pd_handle};
  return pd;
}

void ibv_unimport_pd(struct ibv_pd* pd) { free(pd); }
