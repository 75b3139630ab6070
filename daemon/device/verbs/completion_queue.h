#ifndef RDMAREG_DAEMON_DEVICE_VERBS_COMPLETION_QUEUE_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_COMPLETION_QUEUE_H_

#include <memory>
#include <utility>

#include "daemon/device/device.h"
#include "daemon/device/verbs/handles.h"

namespace rdmareg {

class VerbsCompletionQueue final : public CompletionQueue {
 public:
  // `domain` keeps `context` open.
  static absl::StatusOr<std::shared_ptr<CompletionQueue>> Create(std::shared_ptr<Domain> domain,
                                                                 ibv_context* context,
                                                                 uint32_t entries);
  ~VerbsCompletionQueue() override;

  ibv_cq* get() const { return cq_.get(); }

  absl::StatusOr<size_t> Poll(std::span<WorkCompletion> out) override;
  absl::Status Arm(bool solicited_only) override;
  int fd() const override { return channel_->fd; }
  void Acknowledge() override;

 private:
  VerbsCompletionQueue(std::shared_ptr<Domain> domain, Verbs<ibv_comp_channel> channel,
                       Verbs<ibv_cq> cq)
      : domain_(std::move(domain)), channel_(std::move(channel)), cq_(std::move(cq)) {}

  const std::shared_ptr<Domain> domain_;
  const Verbs<ibv_comp_channel> channel_;
  Verbs<ibv_cq> cq_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_COMPLETION_QUEUE_H_
