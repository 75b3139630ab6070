#ifndef RDMAREG_CLIENT_ABI_MEMORY_HOLD_H_
#define RDMAREG_CLIENT_ABI_MEMORY_HOLD_H_

#include <memory>

#include "client/cache/buffer.h"
#include "client/support/fork.h"

struct rdmareg_memory_hold {
  std::shared_ptr<const rdmareg::client::Buffer> buffer;
  rdmareg::client::ForkStamp stamp;
};

#endif  // RDMAREG_CLIENT_ABI_MEMORY_HOLD_H_
