#include "daemon/device/verbs/verbs_device.h"

#include <endian.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/mapping.h"
#include "daemon/device/sysfs.h"
#include "daemon/device/topology.h"
#include "daemon/device/verbs/quirks.h"
#include "daemon/device/verbs/verbs_domain.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

absl::StatusOr<Verbs<ibv_context>> OpenContext(ibv_device* device) {
  Verbs<ibv_context> context(ibv_open_device(device));
  if (context) return context;
  const int error = errno;
  const char* remedy = "";
  if (error == EACCES) remedy = " (this user needs read and write access to it)";
  if (error == EPERM) remedy = " (a device cgroup may forbid it)";
  if (error == ENOENT) remedy = " (a container must be given the device node)";
  return SystemError(Reason::kDevice, error,
                     absl::StrCat("cannot open /dev/infiniband/", device->dev_name, remedy));
}

// libibverbs does not name its providers, but the kernel driver's name is close.
std::string ProviderOf(const ibv_device& device, const ibv_device_attr& attributes) {
  constexpr uint32_t kRxeVendor = 0xffffff;
  if (attributes.vendor_id == kRxeVendor) return "rxe";
  const std::string driver = LinkName(absl::StrCat(device.ibdev_path, "/device/driver"));
  if (driver.empty()) return "unknown";
  if (driver == "bnxt_en") return "bnxt_re";
  if (driver == "hns3") return "hns";
  if (driver == "ice" || driver == "i40e") return "irdma";
  return std::string(absl::StripSuffix(driver.substr(0, driver.find('.')), "_core"));
}

// Only a kernel and provider that know the call get as far as looking at the descriptor.
bool TakesDmaBufs(ibv_pd* pd) {
  return ibv_reg_dmabuf_mr(pd, 0, PageSize(), 0, -1, IBV_ACCESS_LOCAL_WRITE) == nullptr &&
         errno == EBADF;
}

bool SameFile(int a, int b) {
  struct stat first {};
  struct stat second {};
  return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

bool CanBeImported(ibv_device* device) {
  const auto scratch = OpenContext(device);
  if (!scratch.ok()) return false;
  const int copy = fcntl((*scratch)->cmd_fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return false;
  const Verbs<ibv_context> imported(ibv_import_device(copy));
  // Whether a failed import has closed the descriptor depends on how far it got.
  if (!imported && SameFile(copy, (*scratch)->cmd_fd)) close(copy);
  return imported != nullptr;
}

absl::StatusOr<ibv_device_attr> QueryDevice(ibv_context* context) {
  ibv_device_attr attributes{};
  const int error = ErrnoOf(ibv_query_device(context, &attributes));
  if (error != 0) return SystemError(Reason::kDevice, error, "cannot query the device");
  return attributes;
}

absl::StatusOr<ibv_port_attr> QueryPort(ibv_context* context, int number) {
  ibv_port_attr attributes{};
  const int error = ErrnoOf(ibv_query_port(context, number, &attributes));
  if (error == 0) return attributes;
  return SystemError(Reason::kDevice, error, absl::StrCat("cannot query port ", number));
}

std::vector<uint16_t> QueryPkeys(ibv_context* context, int port, int size) {
  std::vector<uint16_t> pkeys(size);
  for (int i = 0; i < size; ++i) {
    __be16 pkey = 0;
    if (ibv_query_pkey(context, port, i, &pkey) == 0) pkeys[i] = be16toh(pkey);
  }
  while (!pkeys.empty() && pkeys.back() == 0) pkeys.pop_back();
  return pkeys;
}

GidEntry Convert(const ibv_gid_entry& entry) {
  GidEntry result{.index = entry.gid_index, .type = GidType::kInfiniBand};
  std::memcpy(result.gid.bytes.data(), entry.gid.raw, sizeof(entry.gid.raw));
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) result.type = GidType::kRoceV1;
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) result.type = GidType::kRoceV2;
  std::array<char, IF_NAMESIZE> name{};
  if (entry.ndev_ifindex != 0 && if_indextoname(entry.ndev_ifindex, name.data()) != nullptr) {
    result.interface = name.data();
  }
  return result;
}

// The IP addresses of this network namespace, as GIDs.
absl::StatusOr<std::vector<Gid>> OwnAddresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) {
    return SystemError(Reason::kDevice, errno, "cannot list the host's IP addresses");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<Gid> addresses;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET6) {
      const in6_addr& six = reinterpret_cast<const sockaddr_in6*>(each->ifa_addr)->sin6_addr;
      std::memcpy(addresses.emplace_back().bytes.data(), &six, sizeof six);
    } else if (family == AF_INET) {
      const in_addr& four = reinterpret_cast<const sockaddr_in*>(each->ifa_addr)->sin_addr;
      Gid mapped{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}};
      std::memcpy(&mapped.bytes[12], &four, sizeof four);
      addresses.push_back(mapped);
    }
  }
  return addresses;
}

// The table also has the addresses of containers' interfaces on this NIC. Their interface numbers
// mean nothing here, and they come and go with the container.
bool IsOurs(const GidEntry& entry, std::span<const Gid> own) {
  if (entry.type == GidType::kInfiniBand || std::ranges::count(own, entry.gid) > 0) return true;
  // A port has a link-local GID even if IPv6 is off.
  return !entry.gid.IsIpv4() && entry.gid.IsLinkLocal() && !entry.interface.empty();
}

// For a port whose GIDs name no interface: IPoIB, or RoCE with its interface down.
std::string InterfaceOf(const ibv_device& device, int port) {
  if (auto parent = ReadAttribute(absl::StrCat(device.ibdev_path, "/parent"))) return *parent;
  const std::string net = absl::StrCat(device.ibdev_path, "/device/net/");
  for (const std::string& name : ListDirectory(net)) {
    if (ReadAttribute(net + name + "/dev_port") == absl::StrCat(port - 1)) return name;
  }
  return "";
}

// The kernel gives "400 Gb/sec (4X NDR)". Older libibverbs has no field for the fastest rates.
uint32_t SpeedOf(const ibv_device& device, int port) {
  const std::string rate =
      ReadAttribute(absl::StrCat(device.ibdev_path, "/ports/", port, "/rate")).value_or("");
  double gigabits = 0;
  if (!absl::SimpleAtod(rate.substr(0, rate.find(' ')), &gigabits)) return 0;
  return static_cast<uint32_t>(gigabits * 1000);
}

absl::StatusOr<Verbs<ibv_pd>> AllocatePd(ibv_context* context) {
  Verbs<ibv_pd> pd(ibv_alloc_pd(context));
  if (pd) return pd;
  const int error = errno;
  return SystemError(
      Reason::kDevice, error,
      absl::StrCat("cannot allocate a protection domain on ", context->device->name));
}

// Tries what cannot be asked, so success also shows that a domain can be allocated.
absl::StatusOr<DeviceCaps> QueryCaps(ibv_context* context) {
  ASSIGN_OR_RETURN(const ibv_device_attr nic, QueryDevice(context));
  ASSIGN_OR_RETURN(const ibv_port_attr port, QueryPort(context, 1));
  ASSIGN_OR_RETURN(const Verbs<ibv_pd> pd, AllocatePd(context));
  const auto count = [](int value) { return static_cast<uint32_t>(std::max(value, 0)); };
  const auto depth = [](int value) { return static_cast<uint8_t>(std::clamp(value, 0, 255)); };
  const std::string provider = ProviderOf(*context->device, nic);
  DeviceCaps caps{
      .provider = provider,
      .firmware = std::string(nic.fw_ver, strnlen(nic.fw_ver, sizeof(nic.fw_ver))),
      .guid = be64toh(nic.sys_image_guid != 0 ? nic.sys_image_guid : nic.node_guid),
      .dmabuf = TakesDmaBufs(pd.get()),
      .direct = CanBeImported(context->device),
      .atomics = nic.atomic_cap != IBV_ATOMIC_NONE && !Quirks::Of(provider).wrong_fetch_and_add,
      .refusal_events = provider != "rxe",
      .max_region_bytes = nic.max_mr_size,
      .max_regions = count(nic.max_mr),
      .max_queue_depth = count(nic.max_qp_wr),
      .max_completions = count(nic.max_cqe),
      .max_sges = count(nic.max_sge),
      // Drivers with no separate limit for reads leave it at 0.
      .max_read_sges =
          count(nic.max_sge_rd > 0 ? std::min(nic.max_sge_rd, nic.max_sge) : nic.max_sge),
      .max_message_bytes = port.max_msg_sz,
      .max_reads_out = depth(nic.max_qp_init_rd_atom),
      .max_reads_in = depth(nic.max_qp_rd_atom),
  };

  // A subfunction's parent is not on the PCI bus, but its grandparent is.
  for (const char* parent : {"/device", "/device/.."}) {
    const std::string path = absl::StrCat(context->device->ibdev_path, parent);
    const auto address = CanonicalPciAddress(LinkName(path));
    if (!address) continue;
    caps.pci_address = *address;
    if (!absl::SimpleAtoi(ReadAttribute(path + "/numa_node").value_or(""), &caps.numa_node)) {
      caps.numa_node = -1;
    }
    break;
  }
  // Some kernels give Soft-RoCE the PCI address of its Ethernet card.
  caps.gpudirect = caps.dmabuf && !caps.pci_address.empty() && caps.provider != "rxe";
  return caps;
}

absl::StatusOr<std::vector<Port>> QueryPorts(ibv_context* context) {
  ASSIGN_OR_RETURN(const ibv_device_attr nic, QueryDevice(context));
  std::vector<Port> ports;
  size_t table_size = 1;
  for (int number = 1; number <= nic.phys_port_cnt; ++number) {
    ASSIGN_OR_RETURN(const ibv_port_attr port, QueryPort(context, number));
    table_size += port.gid_tbl_len;
    ports.push_back({
        .number = static_cast<uint8_t>(number),
        .active = port.state == IBV_PORT_ACTIVE || port.state == IBV_PORT_ACTIVE_DEFER,
        .link_layer = port.link_layer == IBV_LINK_LAYER_ETHERNET ? LinkLayer::kEthernet
                                                                 : LinkLayer::kInfiniBand,
        .mtu = 128U << port.active_mtu,
        .speed_mbps = SpeedOf(*context->device, number),
        .lid = port.lid,
        .needs_grh = (port.flags & IBV_QPF_GRH_REQUIRED) != 0,
        .pkeys = QueryPkeys(context, number, port.pkey_tbl_len),
    });
  }

  // One call gives the filled entries of all ports, wherever the holes are.
  std::vector<ibv_gid_entry> table(table_size);
  const ssize_t filled = ibv_query_gid_table(context, table.data(), table.size(), 0);
  if (filled < 0) {
    return SystemError(Reason::kDevice, static_cast<int>(-filled), "cannot read the GID table");
  }
  ASSIGN_OR_RETURN(const std::vector<Gid> own, OwnAddresses());
  for (const ibv_gid_entry& entry : std::span(table).first(filled)) {
    // An InfiniBand port fills unused entries with the subnet's prefix.
    const bool unused = entry.gid_type == IBV_GID_TYPE_IB && entry.gid.global.interface_id == 0;
    if (unused || entry.port_num - 1 >= ports.size()) continue;
    GidEntry gid = Convert(entry);
    if (IsOurs(gid, own)) ports[entry.port_num - 1].gids.push_back(std::move(gid));
  }
  for (Port& port : ports) {
    if (!port.gids.empty()) port.interface = port.gids.front().interface;
    if (port.interface.empty()) port.interface = InterfaceOf(*context->device, port.number);
  }
  return ports;
}

const char* QueuePairErrorText(ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_QP_ACCESS_ERR:
      return " refused a peer's key, range or access, which ends the connection";
    case IBV_EVENT_QP_REQ_ERR:
      return " refused a peer's invalid request, which ends the connection";
    case IBV_EVENT_QP_FATAL:
      return " reports a fatal error of the queue pair";
    default:
      return nullptr;
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<VerbsDevice>> VerbsDevice::Open(ibv_device* device) {
  if (device->transport_type == IBV_TRANSPORT_IWARP) {
    return Error(Reason::kUnsupported,
                 "iWARP connects only through its connection manager; use RoCE or InfiniBand");
  }
  if (device->transport_type != IBV_TRANSPORT_IB) {
    return Error(Reason::kUnsupported, "it has no RC queue pairs; use RoCE or InfiniBand");
  }
  ASSIGN_OR_RETURN(Verbs<ibv_context> context, OpenContext(device));
  if (const int error = SetNonBlocking(context->async_fd); error != 0) {
    return SystemError(Reason::kDevice, error, "cannot follow the device's events");
  }
  ASSIGN_OR_RETURN(DeviceCaps caps, QueryCaps(context.get()));
  ASSIGN_OR_RETURN(std::vector<Port> ports, QueryPorts(context.get()));
  return std::shared_ptr<VerbsDevice>(
      new VerbsDevice(std::move(context), std::move(caps), std::move(ports)));
}

VerbsDevice::VerbsDevice(Verbs<ibv_context> context, DeviceCaps caps, std::vector<Port> ports)
    : Device(context->device->name, std::move(caps), std::move(ports)),
      context_(std::move(context)) {}

absl::StatusOr<std::shared_ptr<Domain>> VerbsDevice::DoCreateDomain(bool exported) {
  Verbs<ibv_context> own;
  if (exported) {
    ASSIGN_OR_RETURN(own, OpenContext(context_->device));
  }
  ASSIGN_OR_RETURN(Verbs<ibv_pd> pd, AllocatePd(exported ? own.get() : context_.get()));
  return std::make_shared<VerbsDomain>(shared_from_this(), std::move(own), std::move(pd));
}

std::vector<DeviceEvent> VerbsDevice::TakeEvents() {
  std::vector<DeviceEvent> events;
  while (CheckAlive().ok()) {
    ibv_async_event event{};
    if (ibv_get_async_event(context_.get(), &event) != 0) {
      if (errno != EAGAIN && errno != EINTR) Fail(events);
      break;
    }
    Interpret(event, events);
    // Destroying a queue pair waits for this, which is what makes it safe to look at above.
    ibv_ack_async_event(&event);
  }
  if (ports_stale_) {
    const auto call = Watch();
    // We can hear of a new MTU before rxe does. It then gives the old one, but not until the
    // interface has finished changing, so a second answer is right.
    QueryPorts(context_.get()).IgnoreError();
    // A failure leaves them stale. If the device is going away, an event will say so.
    if (auto now = QueryPorts(context_.get()); now.ok()) {
      ports_stale_ = false;
      Update(*std::move(now), events);
    }
  }
  return events;
}

void VerbsDevice::Interpret(const ibv_async_event& event, std::vector<DeviceEvent>& events) {
  if (const char* text = QueuePairErrorText(event.event_type)) {
    events.push_back({.kind = DeviceEvent::Kind::kQueuePairError,
                      .device = shared_from_this(),
                      .queue_pair_tag = reinterpret_cast<uintptr_t>(event.element.qp->qp_context),
                      .refusal = event.event_type != IBV_EVENT_QP_FATAL,
                      .what = name() + text});
    return;
  }
  switch (event.event_type) {
    case IBV_EVENT_DEVICE_FATAL:
      Fail(events);
      break;
    case IBV_EVENT_PORT_ERR: {
      // A link that is up again by the time we look has still been down.
      std::vector<Port> then = ports();
      for (Port& port : then) port.active &= port.number != event.element.port_num;
      Update(std::move(then), events);
      MarkPortsStale();
      break;
    }
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
      MarkPortsStale();
      break;
    default:
      break;
  }
}

void VerbsDevice::Update(std::vector<Port> ports, std::vector<DeviceEvent>& events) {
  for (DeviceEvent& event : UpdatePorts(std::move(ports))) events.push_back(std::move(event));
}

void VerbsDevice::Fail(std::vector<DeviceEvent>& events) {
  MarkFailed();
  events.push_back({.kind = DeviceEvent::Kind::kFatal,
                    .device = shared_from_this(),
                    .what = name() + " has had a fatal error or is being removed"});
}

}  // namespace rdmareg
