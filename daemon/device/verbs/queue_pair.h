#ifndef RDMAREG_DAEMON_DEVICE_VERBS_QUEUE_PAIR_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_QUEUE_PAIR_H_

#include <atomic>
#include <memory>
#include <utility>

#include "daemon/device/device.h"
#include "daemon/device/verbs/handles.h"
#include "daemon/device/verbs/quirks.h"

namespace rdmareg {

class VerbsQueuePair final : public QueuePair {
 public:
  // `domain` owns `pd`.
  static absl::StatusOr<std::unique_ptr<QueuePair>> Create(std::shared_ptr<Domain> domain,
                                                           ibv_pd* pd,
                                                           const QueuePairOptions& options);
  ~VerbsQueuePair() override;

  uint32_t number() const override { return qp_->qp_num; }
  absl::Status Connect(const Connection& connection) override;
  absl::Status ToError() override;
  absl::Status Reset() override;
  absl::Status Recreate() override;
  absl::StatusOr<QueuePairStatus> Query() override;
  Posted PostSend(std::span<const SendRequest> requests) override;
  Posted PostReceive(std::span<const ReceiveRequest> requests) override;

 private:
  VerbsQueuePair(std::shared_ptr<Domain> domain, QueuePairOptions options, Verbs<ibv_qp> qp)
      : domain_(std::move(domain)), options_(std::move(options)), qp_(std::move(qp)) {}

  absl::Status Initialize();
  absl::Status Modify(ibv_qp_attr attributes, int mask, const char* step);
  absl::Status PostError(int error, const char* queue, uint32_t depth) const;

  const std::shared_ptr<Domain> domain_;
  const QueuePairOptions options_;
  const Quirks quirks_ = Quirks::Of(domain_->device().caps().provider);
  bool abandoned_ = false;  // The NIC may still have an earlier queue pair, whose handle is gone.
  Verbs<ibv_qp> qp_;
  // mlx5 takes a send in any state, and loses one that comes before the connection.
  std::atomic<bool> is_new_ = true;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_QUEUE_PAIR_H_
