#ifndef RDMAREG_DAEMON_DEVICE_VERBS_VERBS_DOMAIN_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_VERBS_DOMAIN_H_

#include <memory>
#include <optional>
#include <set>

#include "daemon/device/device.h"
#include "daemon/device/verbs/handles.h"

namespace rdmareg {

class VerbsDomain final : public Domain {
 public:
  // `own_context` is null for a domain in the device's context.
  VerbsDomain(std::shared_ptr<Device> device, Verbs<ibv_context> own_context, Verbs<ibv_pd> pd);
  ~VerbsDomain() override;

  std::optional<DomainExport> exported() const override;

 private:
  bool IsAbandoned(uint32_t lkey) ABSL_LOCKS_EXCLUDED(mu_);

  absl::StatusOr<Registration> DoRegister(const RegisterArgs& request) override;
  absl::Status DoDeregister(const Registration& registration) override;
  absl::StatusOr<std::shared_ptr<CompletionQueue>> DoCreateCompletionQueue(
      uint32_t entries) override;
  absl::StatusOr<std::unique_ptr<QueuePair>> DoCreateQueuePair(
      const QueuePairOptions& options) override;

  Verbs<ibv_context> own_context_;
  Verbs<ibv_pd> pd_;
  absl::Mutex mu_;
  // The keys of regions that the NIC may still have, and whose handles are gone.
  std::set<uint32_t> abandoned_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_VERBS_DOMAIN_H_
