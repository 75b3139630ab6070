#include "client/transfer/direct.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <cinttypes>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/printable.h"
#include "client/abi/guard.h"
#include "client/client.h"
#include "proto/registry.pb-c.h"
#include "rdmareg/transfer.h"

namespace rdmareg::client {
namespace {

static_assert(kLocalWrite == IBV_ACCESS_LOCAL_WRITE && kRemoteWrite == IBV_ACCESS_REMOTE_WRITE &&
              kRemoteRead == IBV_ACCESS_REMOTE_READ && kRemoteAtomic == IBV_ACCESS_REMOTE_ATOMIC);

constexpr char kBrokeredWay[] = "connect without direct mode and use an endpoint";

const Method<Rdmareg__V1__OpenDirectResponse> kOpenDirect = {
    "/rdmareg.v1.Registry/OpenDirect", &rdmareg__v1__open_direct_response__descriptor};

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

// An imported context and its domain.
struct Context {
  explicit Context(const Verbs& loaded) : verbs(loaded) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() {
    if (pd != nullptr) verbs.unimport_pd(pd);
    if (context != nullptr) verbs.close_device(context);
  }

  const Verbs& verbs;
  const char* device = "";
  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
};

Result<std::shared_ptr<Context>> Import(Connection& connection, const std::string& device) {
  Rdmareg__V1__OpenDirectRequest request = RDMAREG__V1__OPEN_DIRECT_REQUEST__INIT;
  request.device = Text(device);
  const auto undo = [](Connection& late, const Rdmareg__V1__OpenDirectResponse& reply) {
    late.DropDescriptor(reply.descriptor_id);
  };
  RDMAREG_ASSIGN(const auto reply, connection.Call(kOpenDirect, request.base, {.late = undo}));
  RDMAREG_ASSIGN(const PrivateFd received, connection.TakeDescriptor(reply->descriptor_id));
  static const Result<Verbs> verbs = LoadVerbs();
  RDMAREG_TRY(verbs.status());

  auto imported = std::make_shared<Context>(*verbs);
  imported->device = InternDevice(reply->device);
  UniqueFd fd(fcntl(received.get(), F_DUPFD_CLOEXEC, 0));
  if (fd) imported->context = verbs->import_device(fd.get());
  if (imported->context != nullptr) {
    static_cast<void>(fd.Release());
    imported->pd = verbs->import_pd(imported->context, reply->pd_handle);
  }
  if (imported->pd != nullptr) return imported;
  return Fail(Reason::kUnsupported,
              "cannot import the context of %s (%s): its provider must support that, and this "
              "process must see the device in /sys and /dev/infiniband; otherwise %s",
              imported->device, ErrnoText(errno).c_str(), kBrokeredWay);
}

class Contexts : public Extension {
 public:
  explicit Contexts(Client& client) : client_(client) {}

  // The empty name is the default device's.
  Result<std::shared_ptr<Context>> On(const std::string& device) {
    RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client_.connection());
    const std::lock_guard lock(mu_);
    if (std::exchange(serial_, connection->serial()) != connection->serial()) contexts_.clear();
    if (const auto known = contexts_.find(device); known != contexts_.end()) return known->second;
    RDMAREG_ASSIGN(const auto imported, Import(*connection, device));
    // The device may be known under another of its names.
    return contexts_[device] = contexts_.emplace(imported->device, imported).first->second;
  }

  void OnClose() override {
    const std::lock_guard lock(mu_);
    contexts_.clear();
  }

 private:
  Client& client_;
  std::mutex mu_;  // Held across the import, which happens once for each device.
  uint64_t serial_ = 0;
  std::map<std::string, std::shared_ptr<Context>> contexts_;
};

class InPlace : public Buffer {
 public:
  InPlace(uintptr_t start, uint64_t length) {
    address = start;
    size = length;
    path = Path::kInPlace;
    why = "direct mode registered the pointer itself";
  }

  int fd() const override { return -1; }

  Result<Keys> RegisterInPlace(Client& client, uint64_t offset, uint64_t length,
                               const Request& request) override {
    const auto regions = std::make_shared<std::vector<std::shared_ptr<ibv_mr>>>();
    Keys keys = {.length = length, .access = request.access, .exact = true, .owner = regions};
    keys.access = WithImplied(keys.access);
    const bool may_do_without = (keys.access & kLocalWrite) == 0;
    if (request.has(RDMAREG_LOCAL_WRITE_IF_POSSIBLE)) keys.access |= kLocalWrite;
    const unsigned ordering =
        request.has(RDMAREG_RELAXED_ORDERING) ? IBV_ACCESS_RELAXED_ORDERING : 0;

    const uintptr_t start = address + offset;
    for (const std::string& device :
         request.devices.empty() ? std::vector<std::string>(1) : request.devices) {
      RDMAREG_ASSIGN(const auto context, client.extension<Contexts>().On(device));
      const auto attempt = [&] {
        return context->verbs.reg_mr(context->pd, reinterpret_cast<void*>(start), length, start,
                                     keys.access | ordering);
      };
      ibv_mr* region = attempt();
      if (region == nullptr && errno == EFAULT && may_do_without) {
        keys.access &= ~kLocalWrite;
        region = attempt();
      }
      if (region == nullptr) return Refusal(errno, context->device, length);
      regions->emplace_back(region, [context](ibv_mr* own) { context->verbs.dereg_mr(own); });
      keys.placements.push_back(
          {.device = context->device, .segments = {{start, length, region->lkey, region->rkey}}});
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
};

}  // namespace

std::shared_ptr<Buffer> InPlaceBuffer(Client& client, uintptr_t start, uint64_t length) {
  const Result<std::shared_ptr<Connection>> connection = client.connection();
  if (!connection.ok() || !(*connection)->direct()) return nullptr;
  return std::make_shared<InPlace>(start, length);
}

extern "C" rdmareg_reason rdmareg_direct_verbs(rdmareg_client* client, const char* device,
                                               ibv_context** context, ibv_pd** pd) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(Client* const self, Unwrap(client));
    RDMAREG_TRY(NotNull(context, "context"));
    RDMAREG_TRY(NotNull(pd, "pd"));
    RDMAREG_ASSIGN(const auto imported, self->extension<Contexts>().On(Printable(Text(device))));
    *context = imported->context;
    *pd = imported->pd;
    return {};
  });
}

}  // namespace rdmareg::client
