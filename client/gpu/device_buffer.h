// GPU memory that the NIC reaches directly.
#ifndef RDMAREG_CLIENT_GPU_DEVICE_BUFFER_H_
#define RDMAREG_CLIENT_GPU_DEVICE_BUFFER_H_

#include <memory>

#include "client/cache/buffer.h"
#include "client/gpu/runtime.h"
#include "client/gpu/span.h"

namespace rdmareg::client::gpu {

// Transfers and `sync` order their work with the GPU of any buffer of this class.
class DeviceBuffer : public Buffer {
 public:
  explicit DeviceBuffer(const Context& context);

  const Context& context() const { return context_; }

  // Makes what a NIC has finished writing visible to the GPU's later work.
  Status Flush() const;
  bool needs_flush() const { return needs_flush_; }

 private:
  const Context context_;
  const bool needs_flush_;
};

// Exports the allocation around `span`, or of a VMM reservation the chunks that the client has not
// exported yet. Unsupported means that the memory can only be staged.
Result<std::shared_ptr<Buffer>> ExportBuffer(Client& client, const Span& span);

// Adds the likely cause to a failure to map a GPU's memory for the NIC.
Status BlameBar1(const Gpu& gpu, const Status& failure);

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_DEVICE_BUFFER_H_
