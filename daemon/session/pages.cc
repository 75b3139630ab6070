#include "daemon/session/pages.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include <cerrno>

#include "daemon/support/error.h"
#include "proto/status_page.h"

namespace rdmareg {

absl::StatusOr<PublishedPage> PublishedPage::Create(const char* name) {
  const auto failure = [] {
    return SystemError(Reason::kInternal, errno, "the daemon cannot make a status page");
  };
  PublishedPage page{.fd = UniqueFd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING))};
  // Allocated now, so that a shortage is an error here and not a SIGBUS later.
  if (!page.fd || fallocate(page.fd.get(), 0, 0, static_cast<off_t>(PageSize())) != 0) {
    return failure();
  }
  page.mapping = Mapping::Map(page.fd.get(), 0, PageSize(), PROT_READ | PROT_WRITE);
  constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL;
  if (!page.mapping || fcntl(page.fd.get(), F_ADD_SEALS, kSeals) != 0) return failure();
  return page;
}

absl::StatusOr<std::unique_ptr<Liveness>> Liveness::Create(uint64_t epoch) {
  ASSIGN_OR_RETURN(PublishedPage page, PublishedPage::Create("rdmareg-liveness"));
  auto& shown = *page.mapping.As<proto::LivenessPage>();
  shown.version = proto::kStatusPageVersion;
  shown.epoch = epoch;
  shown.owner = gettid();

  std::unique_ptr<Liveness> self(new Liveness(std::move(page)));
  self->list_.list.next = &self->entry_;
  self->entry_.next = &self->list_.list;
  self->list_.futex_offset =
      reinterpret_cast<intptr_t>(&shown.owner) - reinterpret_cast<intptr_t>(&self->entry_);
  if (syscall(SYS_set_robust_list, &self->list_, sizeof self->list_) != 0) {
    return SystemError(Reason::kInternal, errno, "cannot register a robust futex");
  }
  return self;
}

Liveness::~Liveness() {
  page_.mapping.As<proto::LivenessPage>()->owner = FUTEX_OWNER_DIED;
  syscall(SYS_set_robust_list, nullptr, sizeof list_);
}

}  // namespace rdmareg
