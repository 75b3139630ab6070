#include "client/memory/direct.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <cinttypes>
#include <utility>
#include <vector>

namespace rdmareg::client {
namespace {

static_assert(kLocalWrite == IBV_ACCESS_LOCAL_WRITE && kRemoteWrite == IBV_ACCESS_REMOTE_WRITE &&
              kRemoteRead == IBV_ACCESS_REMOTE_READ && kRemoteAtomic == IBV_ACCESS_REMOTE_ATOMIC);

constexpr char kBrokeredWay[] = "connect without direct mode and use an endpoint";

struct Verbs {
  decltype(&ibv_import_device) import_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_import_pd) import_pd;
  decltype(&ibv_unimport_pd) unimport_pd;
  decltype(&ibv_reg_mr_iova2) reg_mr;
  decltype(&ibv_dereg_mr) dereg_mr;
};

Result<Verbs> LoadVerbs() {
  void* const library = dlopen("libibverbs.so.1", RTLD_NOW);
  bool whole = library != nullptr;
  // The program's own view of a symbol comes first, as it would had we linked the library.
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    void* const global = dlsym(RTLD_DEFAULT, name);
    function =
        reinterpret_cast<Function>(global != nullptr || !whole ? global : dlsym(library, name));
    whole = whole && function != nullptr;
  };
  Verbs verbs{};
  find(verbs.import_device, "ibv_import_device");
  find(verbs.close_device, "ibv_close_device");
  find(verbs.import_pd, "ibv_import_pd");
  find(verbs.unimport_pd, "ibv_unimport_pd");
  find(verbs.reg_mr, "ibv_reg_mr_iova2");
  find(verbs.dereg_mr, "ibv_dereg_mr");
  if (whole) return verbs;
  return Fail(Reason::kUnsupported,
              "direct mode needs libibverbs.so.1 of rdma-core 31 or later; install it, or %s",
              kBrokeredWay);
}

const Result<Verbs>& LoadedVerbs() {
  static const Result<Verbs> verbs = LoadVerbs();
  return verbs;
}

Result<std::shared_ptr<VerbsContext>> Import(Connection& connection, const std::string& device) {
  RDMAREG_ASSIGN(const DirectHandles handles, OpenDirect(connection, device));
  const Result<Verbs>& verbs = LoadedVerbs();
  RDMAREG_TRY(verbs.status());

  auto imported = std::make_shared<VerbsContext>();
  imported->device = handles.device;
  UniqueFd fd(fcntl(handles.context.get(), F_DUPFD_CLOEXEC, 0));
  if (fd) imported->context = verbs->import_device(fd.get());
  if (imported->context != nullptr) {
    static_cast<void>(fd.Release());
    imported->pd = verbs->import_pd(imported->context, handles.pd);
  }
  if (imported->pd != nullptr) return imported;
  return Fail(Reason::kUnsupported,
              "cannot import the context of %s (%s): its provider must support that, and this "
              "process must see the device in /sys and /dev/infiniband; otherwise %s",
              imported->device, ErrnoText(errno).c_str(), kBrokeredWay);
}

class InPlaceBuffer : public Buffer {
 public:
  InPlaceBuffer(VerbsContexts& contexts, uintptr_t start, uint64_t length,
                std::optional<gpu::Span> span)
      : contexts_(contexts), span_(std::move(span)) {
    address = start;
    size = length;
    path = Path::kInPlace;
    remappable = span_ && span_->kind() == gpu::Allocation::Kind::kChunk;
    why = "direct mode registered the pointer itself";
  }

  int fd() const override { return -1; }
  bool StillMapped(uintptr_t start, uint64_t length) const override {
    return !span_ || span_->Unchanged(start, length);
  }

  Result<Keys> RegisterInPlace(Connection& connection, uint64_t offset, uint64_t length,
                               const RegisterOptions& options) override {
    const auto regions = std::make_shared<std::vector<std::shared_ptr<ibv_mr>>>();
    Keys keys = {.length = length,
                 .access = options.access,
                 .exact = true,
                 .owner = regions,
                 .epoch = connection.epoch(),
                 .connection = connection.serial()};
    keys.access = WithImplied(keys.access);
    const bool may_do_without = (keys.access & kLocalWrite) == 0;
    if (options.has(RDMAREG_LOCAL_WRITE_IF_POSSIBLE)) keys.access |= kLocalWrite;
    const bool amd = span_ && span_->context().runtime().vendor() == gpu::Vendor::kHip;
    const unsigned ordering =
        options.has(RDMAREG_RELAXED_ORDERING) && !amd ? IBV_ACCESS_RELAXED_ORDERING : 0;

    const uintptr_t start = address + offset;
    for (const std::string& device :
         options.devices.empty() ? std::vector<std::string>(1) : options.devices) {
      RDMAREG_ASSIGN(const auto imported, contexts_.On(connection, device));
      const auto attempt = [&] {
        return LoadedVerbs()->reg_mr(imported->pd, reinterpret_cast<void*>(start), length, start,
                                     keys.access | ordering);
      };
      ibv_mr* region = attempt();
      if (region == nullptr && errno == EFAULT && may_do_without) {
        keys.access &= ~kLocalWrite;
        region = attempt();
      }
      if (region == nullptr) return Refusal(errno, imported->device, length);
      regions->emplace_back(region, [imported](ibv_mr* own) { LoadedVerbs()->dereg_mr(own); });
      keys.placements.push_back(
          {.device = imported->device, .segments = {{start, length, region->lkey, region->rkey}}});
    }
    return keys;
  }

 private:
  static Status Refusal(int error, const char* device, uint64_t length) {
    const bool shortage = error == ENOMEM || error == EPERM;
    return Fail(shortage ? Reason::kExhausted : Reason::kUnsupported,
                "%s cannot register %" PRIu64 " bytes in place (%s); %s", device, length,
                ErrnoText(error).c_str(),
                shortage ? "they count against this process's memlock limit, so raise that"
                         : "they must be mapped, and GPU memory needs a peer-memory module");
  }

  VerbsContexts& contexts_;
  const std::optional<gpu::Span> span_;
};

}  // namespace

VerbsContext::~VerbsContext() {
  if (pd != nullptr) LoadedVerbs()->unimport_pd(pd);
  if (context != nullptr) LoadedVerbs()->close_device(context);
}

Result<std::shared_ptr<VerbsContext>> VerbsContexts::On(Connection& connection,
                                                        const std::string& device) {
  {
    Table doomed;
    const MutexLock lock(mutex_);
    if (serial_ < connection.serial()) {
      serial_ = connection.serial();
      doomed.swap(contexts_);
    }
    if (const auto known = contexts_.find(device);
        known != contexts_.end() && serial_ == connection.serial())
      return known->second;
  }
  RDMAREG_ASSIGN(const auto imported, Import(connection, device));
  const MutexLock lock(mutex_);
  if (serial_ != connection.serial())
    return Fail(Reason::kUnavailable, "the client has been closed or has reconnected");
  // The device may be known under another of its names.
  return contexts_[device] = contexts_.emplace(imported->device, imported).first->second;
}

void VerbsContexts::CloseAll() {
  Table doomed;
  const MutexLock lock(mutex_);
  serial_ = UINT64_MAX;
  doomed.swap(contexts_);
}

std::shared_ptr<Buffer> VerbsContexts::InPlace(uintptr_t start, uint64_t length,
                                               std::optional<gpu::Span> span) {
  return std::make_shared<InPlaceBuffer>(*this, start, length, std::move(span));
}

}  // namespace rdmareg::client
