#include "tests/daemon/device/fake_verbs.h"

#include <endian.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <cstring>
#include <deque>
#include <list>
#include <mutex>

#undef ibv_query_port

namespace rdmareg {
namespace {

struct Context : ibv_context {
  std::deque<ibv_async_event> events;
};

struct Nic : ibv_device {
  FakeNic fake;
  bool gone = false;
  std::list<Context> contexts;
};

struct World {
  std::list<Nic> nics;
  std::map<void*, std::shared_ptr<void>> objects;
  int list_error = 0;
};

std::recursive_mutex mu;
World* world = nullptr;
using Lock = std::lock_guard<std::recursive_mutex>;

Nic& NicOf(ibv_context* context) { return *static_cast<Nic*>(context->device); }

Nic& Named(const std::string& name) {
  for (Nic& nic : world->nics) {
    if (!nic.gone && nic.fake.name == name) return nic;
  }
  std::abort();
}

template <typename T>
T* Make(ibv_context* context, int error) {
  errno = NicOf(context).gone ? EIO : error;
  if (errno != 0) return nullptr;
  const auto object = std::make_shared<T>();
  object->context = context;
  world->objects[object.get()] = object;
  return object.get();
}

template <typename T>
int Destroy(T* object, int error = 0) {
  const Lock lock(mu);
  if (NicOf(object->context).gone) error = EIO;
  const bool freed =
      error == 0 || (error == EIO && std::getenv("RDMAV_ALLOW_DISASSOC_DESTROY") != nullptr);
  if (freed) {
    EXPECT_EQ(world->objects.erase(object), 1);
  }
  errno = error;
  return freed ? 0 : error;
}

Context* NewContext(Nic& nic, int cmd_fd) {
  Context& context = nic.contexts.emplace_back();
  context.device = &nic;
  context.cmd_fd = cmd_fd;
  context.async_fd = eventfd(0, EFD_SEMAPHORE);
  context.ops.post_recv = [](ibv_qp*, ibv_recv_wr*, ibv_recv_wr**) { return 0; };
  context.ops.post_send = [](ibv_qp* qp, ibv_send_wr* chain, ibv_send_wr**) {
    const Lock lock(mu);
    int& length = NicOf(qp->context).fake.chains.emplace_back();
    for (; chain != nullptr; chain = chain->next) ++length;
    return 0;
  };
  return &context;
}

}  // namespace

FakeVerbs::FakeVerbs() {
  world = new World;
  root_.Write("dev/null");
}

FakeVerbs::~FakeVerbs() {
  EXPECT_EQ(world->objects.size(), 0);
  for (const Nic& nic : world->nics) EXPECT_EQ(nic.contexts.size(), 0) << nic.name;
  delete std::exchange(world, nullptr);
}

void FakeVerbs::Plug(const FakeNic& fake) {
  const Lock lock(mu);
  Nic& nic = world->nics.emplace_back();
  nic.fake = fake;
  nic.transport_type = fake.transport;
  const std::string sysfs = "sys/class/infiniband/" + fake.name;
  const std::string pci = "sys/bus/pci/devices/" + fake.pci_address;
  absl::SNPrintF(nic.name, sizeof(nic.name), "%s", fake.name);
  absl::SNPrintF(nic.dev_name, sizeof(nic.dev_name), "uverbs%d", world->nics.size() - 1);
  absl::SNPrintF(nic.ibdev_path, sizeof(nic.ibdev_path), "%s/%s", root_.path(), sysfs);
  root_.Remove(pci + "/driver");
  root_.Link(sysfs + "/device", pci);
  root_.Link(pci + "/driver", "sys/bus/pci/drivers/" + fake.driver);
  root_.Write(pci + "/numa_node", "1\n");
  root_.Write(sysfs + "/ports/1/rate", fake.rate + "\n");
  root_.Write(std::string("dev/infiniband/") + nic.dev_name);
}

void FakeVerbs::Unplug(const std::string& name) {
  const Lock lock(mu);
  Nic& nic = Named(name);
  Raise(name, {.event_type = IBV_EVENT_DEVICE_FATAL});
  nic.gone = true;
  root_.Remove("sys/class/infiniband/" + name);
  root_.Remove(std::string("dev/infiniband/") + nic.dev_name);
}

void FakeVerbs::Edit(const std::string& name, const std::function<void(FakeNic&)>& edit) {
  const Lock lock(mu);
  edit(Named(name).fake);
}

FakeNic FakeVerbs::Look(const std::string& name) {
  const Lock lock(mu);
  return Named(name).fake;
}

void FakeVerbs::Raise(const std::string& name, const ibv_async_event& event) {
  const Lock lock(mu);
  Context& context = Named(name).contexts.front();
  context.events.push_back(event);
  eventfd_write(context.async_fd, 1);
}

void FakeVerbs::FailListing(int error) {
  const Lock lock(mu);
  world->list_error = error;
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  const Lock lock(mu);
  errno = world->list_error;
  if (errno != 0) return nullptr;
  auto** const list = new ibv_device*[world->nics.size() + 1]();
  *count = 0;
  for (Nic& nic : world->nics) {
    if (!nic.gone && nic.fake.has_provider) list[(*count)++] = &nic;
  }
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

ibv_context* ibv_open_device(ibv_device* device) {
  const Lock lock(mu);
  Nic& nic = *static_cast<Nic*>(device);
  errno = nic.fake.open_error;
  return errno != 0 ? nullptr : NewContext(nic, memfd_create(nic.name, MFD_CLOEXEC));
}

ibv_context* ibv_import_device(int cmd_fd) {
  const Lock lock(mu);
  struct stat given {};
  struct stat known {};
  fstat(cmd_fd, &given);
  for (Nic& nic : world->nics) {
    for (const Context& context : nic.contexts) {
      if (fstat(context.cmd_fd, &known) != 0 || known.st_ino != given.st_ino) continue;
      errno = nic.fake.import_error;
      return errno != 0 ? nullptr : NewContext(nic, cmd_fd);
    }
  }
  errno = ENODEV;
  return nullptr;
}

int ibv_close_device(ibv_context* context) {
  const Lock lock(mu);
  close(context->cmd_fd);
  close(context->async_fd);
  NicOf(context).contexts.remove_if([&](const Context& each) { return &each == context; });
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* out) {
  const Lock lock(mu);
  *out = {.fw_ver = "28.39.1002",
          .sys_image_guid = htobe64(0x1070fd0300a1b2c3),
          .max_mr_size = uint64_t{2} << 30,
          .max_qp_wr = 1024,
          .max_sge = 30,
          .max_cqe = 4096,
          .max_qp_rd_atom = 16,
          .max_qp_init_rd_atom = 8};
  out->atomic_cap = NicOf(context).fake.atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
  out->phys_port_cnt = NicOf(context).fake.ports.size();
  return NicOf(context).gone ? EIO : 0;
}

int ibv_query_port(ibv_context* context, uint8_t number, _compat_ibv_port_attr* compat) {
  const Lock lock(mu);
  const FakePort& port = NicOf(context).fake.ports.at(number - 1);
  auto& out = *reinterpret_cast<ibv_port_attr*>(compat);
  out.state = port.active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  out.active_mtu = port.mtu;
  out.gid_tbl_len = 256;
  out.pkey_tbl_len = 16;
  out.lid = port.lid;
  out.link_layer = port.ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  return NicOf(context).gone ? EIO : 0;
}

int ibv_query_pkey(ibv_context* context, uint8_t number, int index, __be16* pkey) {
  const Lock lock(mu);
  const std::vector<uint16_t>& pkeys = NicOf(context).fake.ports.at(number - 1).pkeys;
  *pkey = static_cast<size_t>(index) < pkeys.size() ? htobe16(pkeys[index]) : 0;
  return 0;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t capacity,
                             uint32_t flags, size_t entry_size) {
  const Lock lock(mu);
  size_t count = 0;
  uint32_t number = 0;
  for (const FakePort& port : NicOf(context).fake.ports) {
    ++number;
    for (const auto& [index, entry] : port.gids) {
      if (count == capacity) return -EINVAL;
      entries[count] = {{}, index, number, entry.type, port.ethernet ? if_nametoindex("lo") : 0};
      std::memcpy(&entries[count++].gid, Must(Gid::Parse(entry.address)).bytes.data(), 16);
    }
  }
  return static_cast<ssize_t>(count);
}

// The namespace has the address of every entry that is not foreign.
int getifaddrs(ifaddrs** list) noexcept {
  const Lock lock(mu);
  *list = nullptr;
  for (const Nic& nic : world->nics) {
    for (const FakePort& port : nic.fake.ports) {
      for (const auto& [index, entry] : port.gids) {
        if (entry.foreign) continue;
        const Gid gid = Must(Gid::Parse(entry.address));
        auto* const address = new sockaddr_in6{.sin6_family = AF_INET6};
        std::memcpy(&address->sin6_addr, gid.bytes.data(), gid.bytes.size());
        *list = new ifaddrs{.ifa_next = *list, .ifa_addr = reinterpret_cast<sockaddr*>(address)};
      }
    }
  }
  return 0;
}

void freeifaddrs(ifaddrs* list) noexcept {
  while (list != nullptr) {
    delete reinterpret_cast<sockaddr_in6*>(list->ifa_addr);
    delete std::exchange(list, list->ifa_next);
  }
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  eventfd_t one = 0;
  if (eventfd_read(context->async_fd, &one) != 0) return -1;
  const Lock lock(mu);
  auto& events = static_cast<Context*>(context)->events;
  *event = events.front();
  events.pop_front();
  return 0;
}

void ibv_ack_async_event(ibv_async_event* event) {}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  const Lock lock(mu);
  return Make<ibv_pd>(context, NicOf(context).fake.pd_error);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* pointer, size_t length, uint64_t iova, unsigned access) {
  const Lock lock(mu);
  NicOf(pd->context).fake.last_access = access;
  return Make<ibv_mr>(pd->context, NicOf(pd->context).fake.register_error);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                          int access) {
  const Lock lock(mu);
  errno = NicOf(pd->context).fake.dmabuf_error;
  if (errno == 0 && fd < 0) errno = EBADF;
  return errno != 0 ? nullptr : ibv_reg_mr_iova2(pd, nullptr, length, iova, access);
}

int ibv_dereg_mr(ibv_mr* mr) {
  const Lock lock(mu);
  return Destroy(mr, NicOf(mr->context).fake.deregister_error);
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  const Lock lock(mu);
  auto* const channel = Make<ibv_comp_channel>(context, 0);
  if (channel != nullptr) channel->fd = eventfd(0, 0);
  return channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  close(channel->fd);
  return Destroy(channel);
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user, ibv_comp_channel* channel,
                      int vector) {
  const Lock lock(mu);
  return Make<ibv_cq>(context, 0);
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* attributes) {
  const Lock lock(mu);
  auto* const qp = Make<ibv_qp>(pd->context, 0);
  FakeNic& nic = NicOf(pd->context).fake;
  if (qp != nullptr) {
    qp->qp_context = attributes->qp_context;
    qp->pd = pd;
    qp->qp_num = 100 + nic.queue_pairs_made++;
  }
  const char* const scatter = std::getenv("MLX5_SCATTER_TO_CQE");
  nic.scatters_to_completions = scatter == nullptr || std::strcmp(scatter, "0") != 0;
  return nic.last_queue_pair = qp;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int mask) {
  const Lock lock(mu);
  FakeNic& nic = NicOf(qp->context).fake;
  if (attributes->qp_state == IBV_QPS_RESET)
    qp->state = nic.can_reset ? IBV_QPS_RESET : IBV_QPS_ERR;
  if (attributes->qp_state == IBV_QPS_INIT) {
    if (qp->state == IBV_QPS_ERR) return EINVAL;
    nic.initialized = *attributes;
  }
  if (attributes->qp_state != IBV_QPS_RTR) return 0;
  nic.connected = *attributes;
  nic.connected_mask = mask;
  return nic.connect_timeouts-- > 0 ? ETIMEDOUT : nic.connect_error;
}

int ibv_dealloc_pd(ibv_pd* pd) { return Destroy(pd); }
int ibv_destroy_cq(ibv_cq* cq) { return Destroy(cq); }
int ibv_destroy_qp(ibv_qp* qp) { return Destroy(qp); }

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)

}  // namespace rdmareg
