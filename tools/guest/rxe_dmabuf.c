// SPDX-License-Identifier: GPL-2.0
//
// A kernel module for the test guest that lets Soft-RoCE register dma-bufs, so that the daemon's
// production calls go through the kernel's real uverbs code.
//
// It adds one operation to each rxe device and leaves Debian's driver as it is. The region is
// made through the driver's fast-registration interface, because that interface is stable while
// the way in which rxe stores its pages is not.

#include <linux/dma-buf.h>
#include <linux/module.h>
#include <linux/vmalloc.h>

#include "rxe.h"

// What a region holds until it is deregistered.
struct hold {
  struct dma_buf* buffer;
  struct iosys_map map;
};

static DEFINE_XARRAY(holds);  // By the address of the region.
static int (*driver_dereg_mr)(struct ib_mr*, struct ib_udata*);

static void release(struct hold* hold) {
  if (iosys_map_is_set(&hold->map)) dma_buf_vunmap_unlocked(hold->buffer, &hold->map);
  dma_buf_put(hold->buffer);
  kfree(hold);
}

static struct ib_mr* region_over(struct ib_pd* pd, void* first_page, u32 pages) {
  struct scatterlist* list = kvcalloc(pages, sizeof(*list), GFP_KERNEL);
  if (!list) return ERR_PTR(-ENOMEM);
  sg_init_table(list, pages);
  for (u32 i = 0; i < pages; i++) {
    // To a software device, a DMA address is the page's address in the kernel's linear map.
    sg_dma_address(&list[i]) = (uintptr_t)page_address(vmalloc_to_page(first_page + i * PAGE_SIZE));
    sg_dma_len(&list[i]) = PAGE_SIZE;
  }

  struct ib_mr* mr = pd->device->ops.alloc_mr(pd, IB_MR_TYPE_MEM_REG, pages);
  if (!IS_ERR(mr) && ib_map_mr_sg(mr, list, pages, NULL, PAGE_SIZE) != pages) {
    driver_dereg_mr(mr, NULL);
    mr = ERR_PTR(-ENOMEM);
  }
  kvfree(list);
  return mr;
}

static struct ib_mr* reg_dmabuf(struct ib_pd* pd, u64 offset, u64 length, u64 iova, int fd,
                                int access, struct uverbs_attr_bundle* attrs) {
  struct dma_buf* buffer = dma_buf_get(fd);
  if (IS_ERR(buffer)) return ERR_CAST(buffer);
  struct hold* hold = kzalloc(sizeof(*hold), GFP_KERNEL);
  if (!hold) {
    dma_buf_put(buffer);
    return ERR_PTR(-ENOMEM);
  }
  hold->buffer = buffer;

  int error = -EINVAL;
  if (length == 0 || offset > buffer->size || length > buffer->size - offset) goto fail;
  error = dma_buf_vmap_unlocked(buffer, &hold->map);
  if (error) goto fail;

  struct ib_mr* mr = region_over(pd, hold->map.vaddr + (offset & PAGE_MASK),
                                 PFN_UP(offset + length) - PFN_DOWN(offset));
  error = PTR_ERR_OR_ZERO(mr);
  if (error) goto fail;
  error = xa_insert(&holds, (unsigned long)mr, hold, GFP_KERNEL);
  if (error) {
    driver_dereg_mr(mr, NULL);
    goto fail;
  }

  mr->iova = iova;
  mr->length = length;
  to_rmr(mr)->access = access;
  smp_store_release(&to_rmr(mr)->state, RXE_MR_STATE_VALID);
  return mr;

fail:
  release(hold);
  return ERR_PTR(error);
}

static int dereg_mr(struct ib_mr* mr, struct ib_udata* udata) {
  // The driver refuses only a region with memory windows, which a dma-buf's cannot have.
  struct hold* hold = xa_erase(&holds, (unsigned long)mr);
  const int error = driver_dereg_mr(mr, udata);
  if (hold) release(hold);
  return error;
}

static int extend(struct ib_device* device) {
  if (device->ops.driver_id != RDMA_DRIVER_RXE) return -EOPNOTSUPP;
  driver_dereg_mr = device->ops.dereg_mr;
  device->ops.dereg_mr = dereg_mr;
  device->ops.reg_user_mr_dmabuf = reg_dmabuf;
  return 0;
}

static struct ib_client client = {.name = "rxe_dmabuf", .add = extend};

// There is no exit function: devices keep pointers into this module.
static int __init start(void) { return ib_register_client(&client); }
module_init(start);

MODULE_DESCRIPTION("dma-buf regions for Soft-RoCE, for tests");
MODULE_IMPORT_NS(DMA_BUF);
MODULE_LICENSE("GPL");
