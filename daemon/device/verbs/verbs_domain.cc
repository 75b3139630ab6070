#include "daemon/device/verbs/verbs_domain.h"

#include <cerrno>
#include <utility>

#include "daemon/device/verbs/completion_queue.h"
#include "daemon/device/verbs/queue_pair.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

absl::Status RegistrationError(const Device& device, bool dmabuf, uint64_t length, int error) {
  const std::string what = absl::StrFormat("%s cannot register %d bytes of %s", device.name(),
                                           length, dmabuf ? "a dma-buf" : "host memory");
  constexpr int kEnotsupp = 524;  // Internal to the kernel, but GPU drivers let it out.
  if (dmabuf && (error == kEnotsupp || error == EOPNOTSUPP)) {
    return Error(Reason::kUnsupported,
                 "%s: its exporter refuses the PCI path to this NIC; choose a nearer one (see "
                 "`rdmaregctl topo`), or use staging",
                 what);
  }
  const char* hint = "";
  if (error == ENOMEM) {
    hint = dmabuf ? " (the GPU's BAR1 window may be full, or the NIC out of keys)"
                  : " (the daemon's memlock limit may be too low, or the NIC out of keys)";
  }
  if (error == EFAULT && !dmabuf) {
    hint = " (before Linux 6.2, a read-only descriptor's memfd must be sealed with F_SEAL_WRITE)";
  }
  if (error == EPERM && !dmabuf) hint = " (the daemon's memlock limit may be 0)";
  if (error == EAGAIN) {
    return Error(Reason::kExhausted, "%s: the limit of the daemon's rdma cgroup is reached", what);
  }
  return SystemError(Reason::kDevice, error, what + hint);
}

}  // namespace

VerbsDomain::VerbsDomain(std::shared_ptr<Device> device, Verbs<ibv_context> own_context,
                         Verbs<ibv_pd> pd)
    : Domain(std::move(device)), own_context_(std::move(own_context)), pd_(std::move(pd)) {}

VerbsDomain::~VerbsDomain() {
  const auto call = device().Watch();
  if (!own_context_) {
    pd_.reset();
    return;
  }
  // The importer may still have objects in the domain. It then goes with the context's last holder.
  ibv_dealloc_pd(pd_.release());
  own_context_.reset();
}

std::optional<DomainExport> VerbsDomain::exported() const {
  if (!own_context_) return std::nullopt;
  return DomainExport{own_context_->cmd_fd, pd_->handle};
}

absl::StatusOr<Domain::Registration> VerbsDomain::DoRegister(const RegisterArgs& r) {
  unsigned flags = AccessFlags(r.access);
  if (r.relaxed) flags |= IBV_ACCESS_RELAXED_ORDERING;  // A NIC without it ignores the flag.
  const bool dmabuf = r.fd >= 0;
  ibv_mr* const mr = dmabuf ? ibv_reg_dmabuf_mr(pd_.get(), r.offset, r.length, r.iova, r.fd,
                                                static_cast<int>(flags))
                            : ibv_reg_mr_iova2(pd_.get(), r.pointer, r.length, r.iova, flags);
  if (mr == nullptr) return RegistrationError(device(), dmabuf, r.length, errno);
  return Registration{mr, mr->lkey, mr->rkey};
}

bool VerbsDomain::IsAbandoned(uint32_t lkey) {
  const absl::MutexLock lock(&mu_);
  return abandoned_.contains(lkey);
}

absl::Status VerbsDomain::DoDeregister(const Registration& registration) {
  const auto [error, freed] =
      IsAbandoned(registration.lkey)
          ? Destroyed{EIO, true}
          : CallDestroy(ibv_dereg_mr, static_cast<ibv_mr*>(registration.handle));
  if (error == 0 || IsGone(pd_->context, error)) return absl::OkStatus();
  if (freed) {
    const absl::MutexLock lock(&mu_);
    abandoned_.insert(registration.lkey);
  }
  // An importer can destroy a region under us. The kernel then no longer knows the handle.
  if (own_context_ && (error == ENOENT || error == EINVAL)) return absl::OkStatus();
  return SystemError(Reason::kDevice, error, device().name() + " cannot deregister a region");
}

absl::StatusOr<std::shared_ptr<CompletionQueue>> VerbsDomain::DoCreateCompletionQueue(
    uint32_t entries) {
  return VerbsCompletionQueue::Create(shared_from_this(), pd_->context, entries);
}

absl::StatusOr<std::unique_ptr<QueuePair>> VerbsDomain::DoCreateQueuePair(
    const QueuePairOptions& options) {
  return VerbsQueuePair::Create(shared_from_this(), pd_.get(), options);
}

}  // namespace rdmareg
