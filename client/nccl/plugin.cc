// The tables that NCCL loads. Its opaque pointers are:
//
//   a listener    the id of its ticket, on the heap
//   a comm        a shared pointer to a Sender or Receiver, on the heap
//   a region      a shared pointer to a Region, on the heap
//   a request     a Request
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/unique_fd.h"
#include "client/nccl/connector.h"
#include "client/nccl/errors.h"
#include "client/nccl/nccl_net.h"
#include "client/nccl/receiver.h"
#include "client/nccl/sender.h"

namespace rdmareg::nccl {

// NOLINTBEGIN(readability-identifier-naming): NCCL looks for these names.
extern "C" RDMAREG_API const NetV8 ncclNetPlugin_v8;
extern "C" RDMAREG_API const NetV10 ncclNetPlugin_v10;
// NOLINTEND(readability-identifier-naming)

namespace {

using Comm = std::shared_ptr<Connection>;
using RegionHandle = std::shared_ptr<const Region>;

// NCCL keeps pointers into this, and these versions of its interface never say when it is done.
struct Plugin {
  std::vector<Nic> nics;
  Connector* connector = nullptr;
};
std::atomic<const Plugin*> plugin = nullptr;

// Turns a function that returns a Status into one that NCCL can call.
template <auto Function, typename... Arguments>
NcclResult Entry(Arguments... arguments) {
  try {
    return Report(Function(arguments...));
  } catch (const std::exception& error) {
    return Report(Error(RDMAREG_EXHAUSTED, "out of memory or threads: %s", error.what()));
  }
}

// NCCL 2.28 forgets NCCL_NET_PLUGIN when its last communicator ends, and for the next one loads
// "libnccl-net.so". The loader takes a library that already has that name before it looks for a
// file, so we load one that has our tables. The plugin cannot have the name itself, since ldconfig
// would then make it the default for every job on the host.
void KeepLoadable() {
  static constexpr unsigned char kLibrary[] = {
#include "client/nccl/default_name.inc"
  };
  UniqueFd file(memfd_create("libnccl-net.so", MFD_CLOEXEC));
  void* library = nullptr;
  if (file && write(file.get(), kLibrary, sizeof kLibrary) == sizeof kLibrary) {
    library = dlopen(("/proc/self/fd/" + std::to_string(file.get())).c_str(), RTLD_NOW);
  }
  if (library == nullptr) {
    return Inform(
        "set NCCL_NET_PLUGIN_REF_COUNT=1 if the job ends all its communicators and makes more");
  }
  // The loader knows the library by this path too, so the number must never be used again.
  static_cast<void>(file.Release());
  *static_cast<NetV8*>(dlsym(library, "ncclNetPlugin_v8")) = ncclNetPlugin_v8;
  *static_cast<NetV10*>(dlsym(library, "ncclNetPlugin_v10")) = ncclNetPlugin_v10;
}

Status Start() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (plugin != nullptr) return {};
  const Result<Settings> settings = Settings::FromEnvironment();
  RETURN_IF_FAILED(settings.status());
  const Result<std::shared_ptr<Session>> session = Session::Open(*settings);
  RETURN_IF_FAILED(session.status());
  const Result<std::vector<Nic>> nics = FindNics((*session)->client(), *settings);
  RETURN_IF_FAILED(nics.status());
  const Result<Connector*> connector = Connector::Start(*settings, *session);
  RETURN_IF_FAILED(connector.status());
  plugin = new Plugin{*nics, *connector};
  KeepLoadable();
  return {};
}

// NCCL 2.28 crashes if this fails, so the plugin starts at the next call, which counts its devices.
Status InitV8(Logger logger) {
  SetLogger(logger);
  return {};
}

Status InitV10(Logger logger, void* profiler) { return InitV8(logger); }

Status CountDevices(int* count) {
  Status status = Start();
  *count = status.ok() ? static_cast<int>(plugin.load()->nics.size()) : 0;
  // NCCL prints no warnings by default, and replaces this one with its own, which has no cause.
  if (!status.ok() && std::getenv("NCCL_DEBUG") == nullptr) {  // NOLINT(concurrency-mt-unsafe)
    std::fprintf(stderr, "NET/rdmareg: %s [%s]\n", status.message().c_str(),
                 std::string(status.reason_name()).c_str());
  }
  return status;
}

Result<const Nic*> NicAt(int device) {
  const Plugin* const started = plugin;
  const int count = started == nullptr ? 0 : static_cast<int>(started->nics.size());
  if (device >= 0 && device < count) return &started->nics[device];
  return Error(RDMAREG_INVALID, "there is no device %d among %d", device, count);
}

Connector& connector() { return *plugin.load()->connector; }

template <typename Properties>
Status GetProperties(int device, Properties* properties) {
  const Result<const Nic*> found = NicAt(device);
  RETURN_IF_FAILED(found.status());
  const Nic& nic = **found;
  *properties = {
      .name = nic.device.c_str(),
      .pci_path = detail::OrNull(nic.pci_path),
      .guid = nic.guid,
      .pointer_kinds = kHostPointer | (nic.gpudirect ? kCudaPointer | kDmaBufPointer : 0),
      .global_registrations = 1,
      .speed_mbps = nic.speed_mbps,
      .port = nic.card_port,
      .max_connections = nic.max_connections,
      .max_grouped_receives = kMaxGroup};
  return {};
}

Status GetPropertiesV10(int device, PropertiesV10* properties) {
  RETURN_IF_FAILED(GetProperties(device, properties));
  properties->merged = {.count = 1, .devices = {device}};
  properties->max_p2p_bytes = kLargestMessage;
  properties->max_collective_bytes = kLargestMessage;
  return {};
}

Status Listen(int device, void* handle, void** listener) {
  const Result<const Nic*> nic = NicAt(device);
  RETURN_IF_FAILED(nic.status());
  const Result<Handle> made = connector().Listen(**nic);
  RETURN_IF_FAILED(made.status());
  std::memset(handle, 0, kHandleBytes);
  std::memcpy(handle, &*made, sizeof(Handle));
  *listener = new uint64_t(made->ticket.id);
  return {};
}

Status CloseListener(void* listener) {
  const std::unique_ptr<uint64_t> id(static_cast<uint64_t*>(listener));
  if (id != nullptr) connector().StopListening(*id);
  return {};
}

Status GiveComm(const Connector::Outcome& outcome, void** comm) {
  *comm = outcome.ok() && *outcome != nullptr ? new Comm(*outcome) : nullptr;
  return outcome.status();
}

Status ConnectV10(int device, ConfigV10* config, void* handle, void** comm, void** offload) {
  const Result<const Nic*> nic = NicAt(device);
  if (!nic.ok()) return GiveComm(nic.status(), comm);
  Handle theirs;
  std::memcpy(&theirs, handle, sizeof theirs);
  const int traffic_class = config == nullptr ? kNoTrafficClass : config->traffic_class;
  return GiveComm(connector().Connect(**nic, traffic_class, theirs), comm);
}

Status ConnectV8(int device, void* handle, void** comm, void** offload) {
  return ConnectV10(device, nullptr, handle, comm, offload);
}

Status Accept(void* listener, void** comm, void** offload) {
  return GiveComm(connector().Accept(*static_cast<uint64_t*>(listener)), comm);
}

Status CloseComm(void* comm) {
  delete static_cast<Comm*>(comm);
  return {};
}

template <typename End>
End& Unwrap(void* comm) {
  return static_cast<End&>(**static_cast<Comm*>(comm));
}

const Region* RegionOf(void* region) {
  return region == nullptr ? nullptr : static_cast<RegionHandle*>(region)->get();
}

Status RegisterDmaBuf(void* comm, void* data, size_t size, int kind, uint64_t offset, int fd,
                      void** region) {
  const Result<RegionHandle> registered = Unwrap<Connection>(comm).Register(
      {{static_cast<std::byte*>(data), size}, kind == kCudaPointer, fd, offset});
  *region = registered.ok() ? new RegionHandle(*registered) : nullptr;
  return registered.status();
}

Status Register(void* comm, void* data, size_t size, int kind, void** region) {
  return RegisterDmaBuf(comm, data, size, kind, 0, -1, region);
}

Status Deregister(void* comm, void* region) {
  delete static_cast<RegionHandle*>(region);
  return {};
}

Status GiveRequest(const Result<Request*>& started, void** request) {
  *request = started.ok() ? *started : nullptr;
  return started.status();
}

Status SendV10(void* comm, void* data, size_t size, int tag, void* region, void* profile,
               void** request) {
  return GiveRequest(Unwrap<Sender>(comm).Send(data, size, tag, RegionOf(region)), request);
}

Status SendV8(void* comm, void* data, int size, int tag, void* region, void** request) {
  return SendV10(comm, data, size, tag, region, nullptr, request);
}

template <typename Size>
Status Receive(void* comm, int count, void** data, Size* sizes, int* tags, void** regions,
               void** request) {
  std::array<Receiver::Destination, kMaxGroup> group;
  if (count < 1 || count > std::ssize(group)) {
    return GiveRequest(
        Error(RDMAREG_INVALID, "a receive has %d buffers; give 1 to %zu", count, kMaxGroup),
        request);
  }
  for (int i = 0; i < count; ++i) {
    group[i] = {static_cast<std::byte*>(data[i]), static_cast<size_t>(sizes[i]), tags[i],
                RegionOf(regions[i])};
  }
  return GiveRequest(Unwrap<Receiver>(comm).Receive(std::span(group).first(count)), request);
}

Status ReceiveV10(void* comm, int count, void** data, size_t* sizes, int* tags, void** regions,
                  void** profiles, void** request) {
  return Receive(comm, count, data, sizes, tags, regions, request);
}

// A group is received by one GPU, so one read covers it all.
Status Flush(void* comm, int count, void** data, int* sizes, void** regions, void** request) {
  *request = nullptr;
  for (int i = 0; i < count && *request == nullptr; ++i) {
    if (sizes[i] == 0) continue;
    RETURN_IF_FAILED(
        GiveRequest(Unwrap<Receiver>(comm).Flush(data[i], RegionOf(regions[i])), request));
  }
  return {};
}

Status Test(void* opaque, int* done, int* sizes) {
  Request& request = *static_cast<Request*>(opaque);
  const Result<bool> ended = request.connection->Test(request, sizes);
  *done = ended.ok() && *ended ? 1 : 0;
  return ended.status();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NCCL looks for these names.
extern "C" RDMAREG_API const NetV8 ncclNetPlugin_v8 = {
    .name = "rdmareg",
    .init = Entry<InitV8>,
    .devices = Entry<CountDevices>,
    .get_properties = Entry<GetProperties<PropertiesV8>>,
    .listen = Entry<Listen>,
    .connect = Entry<ConnectV8>,
    .accept = Entry<Accept>,
    .reg_mr = Entry<Register>,
    .reg_mr_dma_buf = Entry<RegisterDmaBuf>,
    .dereg_mr = Entry<Deregister>,
    .isend = Entry<SendV8>,
    .irecv = Entry<Receive<int>>,
    .iflush = Entry<Flush>,
    .test = Entry<Test>,
    .close_send = Entry<CloseComm>,
    .close_recv = Entry<CloseComm>,
    .close_listen = Entry<CloseListener>,
};

extern "C" RDMAREG_API const NetV10 ncclNetPlugin_v10 = {
    .name = "rdmareg",
    .init = Entry<InitV10>,
    .devices = Entry<CountDevices>,
    .get_properties = Entry<GetPropertiesV10>,
    .listen = Entry<Listen>,
    .connect = Entry<ConnectV10>,
    .accept = Entry<Accept>,
    .reg_mr = Entry<Register>,
    .reg_mr_dma_buf = Entry<RegisterDmaBuf>,
    .dereg_mr = Entry<Deregister>,
    .isend = Entry<SendV10>,
    .irecv = Entry<ReceiveV10>,
    .iflush = Entry<Flush>,
    .test = Entry<Test>,
    .close_send = Entry<CloseComm>,
    .close_recv = Entry<CloseComm>,
    .close_listen = Entry<CloseListener>,
};
// NOLINTEND(readability-identifier-naming)

}  // namespace rdmareg::nccl
