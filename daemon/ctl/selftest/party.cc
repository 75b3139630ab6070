#include "daemon/ctl/selftest/party.h"

#include <fcntl.h>
#include <sys/utsname.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/unique_fd.h"
#include "daemon/device/sysfs.h"
#include "daemon/device/verbs/quirks.h"
#include "daemon/support/subnet.h"

namespace rdmareg::ctl {
namespace {

// Not a whole page, so that a NIC or driver that rounds an offset is found out.
constexpr uint64_t kMargin = 1000;
constexpr char kCanary = '#';

template <typename T, typename Serialize>
absl::StatusOr<std::string> ToText(const T* value, Serialize serialize) {
  size_t length = 0;
  RETURN_IF_ERROR(Check(serialize(value, nullptr, 0, &length)));
  std::string bytes(length, 0);
  RETURN_IF_ERROR(Check(serialize(value, bytes.data(), bytes.size(), &length)));
  return absl::Base64Escape(bytes);
}

std::string VersionOf(const std::string& module) {
  return ReadAttribute("/sys/module/" + module + "/version").value_or("of the kernel");
}

// Bad text becomes no bytes, which the library's parsers refuse.
std::string ToBytes(const std::string& text) {
  std::string bytes;
  return absl::Base64Unescape(text, &bytes) ? bytes : "";
}

}  // namespace

absl::StatusOr<Party> Party::Join(const Context& context, const SelftestOptions& options) {
  Party party;
  party.options_ = options;
  const absl::Status joined = party.Connect(ClientDirectory(context), context);
  const auto named_and_draining = [&](const rdmareg_device* device) {
    return device->draining != 0 && absl::c_linear_search(options.devices, device->name);
  };
  // The operator's own directory is subject to neither admission nor a NIC's drain.
  if ((joined.ok() ? absl::c_any_of(DevicesOf(*party.daemon_), named_and_draining)
                   : ReasonOf(joined) == Reason::kDenied) &&
      Exists(OperatorDirectory(context))) {
    RETURN_IF_ERROR(party.Connect(OperatorDirectory(context), context));
  } else {
    RETURN_IF_ERROR(joined);
  }

  party.devices_ = options.devices;
  if (!options.devices.empty()) return party;
  for (const rdmareg_device* device : DevicesOf(*party.daemon_)) {
    if (device->draining != 0) {
      party.skipped_[device->name] = "it is draining; root can test it with --device";
    } else if (std::strcmp(device->health, "down") == 0) {
      party.skipped_[device->name] = "no port is up";
    } else {
      party.devices_.emplace_back(device->name);
    }
  }
  for (const auto* device : std::span(party.daemon_->skipped, party.daemon_->skipped_count)) {
    party.skipped_[device->name] = device->why;
  }
  if (!party.devices_.empty()) return party;
  return Error(Reason::kUnavailable, "there is no device to test (%s); run `rdmaregctl doctor`",
               absl::StrJoin(party.skipped_, "; ", absl::PairFormatter(": ")));
}

absl::Status Party::Connect(const std::string& directory, const Context& context) {
  RETURN_IF_ERROR(ConnectTo(directory, context, client_));
  return Obtain(daemon_, rdmareg_describe, client(), nullptr);
}

absl::StatusOr<size_t> Party::NearestTo(int32_t gpu) const {
  rdmareg_gpu_info info{.size = sizeof info};
  RETURN_IF_ERROR(Check(rdmareg_gpu_get_info(gpu, &info)));
  decltype(daemon_) ranked;
  RETURN_IF_ERROR(Obtain(ranked, rdmareg_describe, client(), info.pci_address));
  for (const rdmareg_device* device : DevicesOf(*ranked)) {
    const auto found = absl::c_find(devices_, device->name);
    if (found != devices_.end()) return found - devices_.begin();
  }
  return 0;
}

Note Party::DescribeHost() const {
  utsname system{};
  uname(&system);
  Note facts = {{"host", system.nodename},
                {"kernel", absl::StrCat(system.release, " ", system.machine)},
                {"page_size", absl::StrCat(PageSize())},
                {"rdmaregctl", rdmareg_version()},
                {"rdmaregd", daemon_->release},
                {"rdma_core", RdmaCoreRelease() != 0 ? absl::StrCat(RdmaCoreRelease()) : "unknown"},
                {"tenant", daemon_->tenant}};
  rdmareg_gpu_info gpu{.size = sizeof gpu};
  if (options_.gpu && rdmareg_gpu_get_info(*options_.gpu, &gpu) == RDMAREG_OK) {
    facts["gpu"] = absl::StrCat(DescribeGpu(options_.gpu), ", at ", gpu.pci_address);
  }
  return facts;
}

Note Party::DescribeDevice(const std::string& name) const {
  Note facts = {{"device", name}};
  for (const rdmareg_device* device : DevicesOf(*daemon_)) {
    if (device->name != name) continue;
    facts.insert({{"provider", device->provider},
                  {"health", device->health},
                  {"pci_address", device->pci_address},
                  {"dmabuf", device->dmabuf != 0 ? "yes" : "no"}});
    const std::string sysfs = "/sys/class/infiniband/" + name;
    facts["firmware"] = ReadAttribute(sysfs + "/fw_ver").value_or("");
    if (const std::string module = LinkName(sysfs + "/device/driver/module"); !module.empty()) {
      facts["driver"] = absl::StrCat(module, " ", VersionOf(module));
    }
    for (const rdmareg_port* port : std::span(device->ports, device->port_count)) {
      const auto rate = ReadAttribute(absl::StrCat(sysfs, "/ports/", port->number, "/rate"));
      facts[absl::StrCat("port_", port->number)] =
          absl::StrCat(port->active != 0 ? "up" : "down", ", ", port->link_layer, " ",
                       port->interface, ", MTU ", port->mtu, rate ? ", " + *rate : "");
      if (port->active == 0) continue;
      facts["link"] =
          absl::StrCat(port->link_layer, ", MTU ", port->mtu, ", ", port->speed_mbps, " Mb/s");
    }
  }
  return facts;
}

std::string DescribeGpu(std::optional<int32_t> gpu) {
  rdmareg_gpu_info info{.size = sizeof info};
  rdmareg_gpu_runtime runtime{.size = sizeof runtime};
  if (!gpu || rdmareg_gpu_get_info(*gpu, &info) != RDMAREG_OK ||
      rdmareg_gpu_get_runtime(info.vendor, &runtime) != RDMAREG_OK) {
    return "";
  }
  return absl::StrFormat("%s, runtime %d.%d, driver %s", info.name, runtime.major, runtime.minor,
                         VersionOf(info.vendor == RDMAREG_GPU_CUDA ? "nvidia" : "amdgpu"));
}

absl::StatusOr<UniqueFd> NewMemfd(uint64_t size) {
  UniqueFd fd(memfd_create("selftest", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (fd && fallocate(fd.get(), 0, 0, static_cast<off_t>(size)) == 0 &&
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0) {
    return fd;
  }
  const int error = errno;
  return SystemError(Reason::kInternal, error, "cannot make a memfd");
}

absl::Status TestMemory::Register(const Party& party, const std::string& device, uint64_t size,
                                  uint32_t access, const Kind& kind) {
  size_ = size;
  staged_ = kind.staged;
  const uint64_t whole = size + 2 * kMargin;
  const char* const name = device.c_str();
  const uint32_t path = kind.staged ? RDMAREG_FORCE_STAGING : RDMAREG_REQUIRE_DIRECT;
  const rdmareg_register_options how{.size = sizeof how,
                                     .access = access,
                                     .flags = RDMAREG_EXACT | path,
                                     .devices = &name,
                                     .device_count = 1,
                                     .label = "selftest"};
  UniqueFd fd;
  if (kind.gpu && kind.pinned) {
    rdmareg_lease* lease = nullptr;
    RETURN_IF_ERROR(Check(
        rdmareg_gpu_allocate_pinned(party.client(), *kind.gpu, whole, &how, &lease, nullptr)));
    pinned_.reset(lease);
    rdmareg_lease_info info{.size = sizeof info};
    RETURN_IF_ERROR(Check(rdmareg_lease_get_info(lease, &info)));
    host_ = static_cast<std::byte*>(info.pointer);
  } else if (kind.gpu) {
    RETURN_IF_ERROR(Obtain(gpu_, rdmareg_gpu_allocate, *kind.gpu, whole));
  } else {
    ASSIGN_OR_RETURN(fd, NewMemfd(whole));
    mapping_ = Mapping::Map(fd.get(), 0, whole, PROT_READ | PROT_WRITE);
    if (!mapping_) return SystemError(Reason::kInternal, errno, "cannot map a memfd");
    host_ = mapping_.data();
  }
  RETURN_IF_ERROR(Fill(0));
  if (fd && !kind.staged) {
    return Obtain(lease_, rdmareg_register_fd, party.client(), fd.get(), kMargin, size, &how);
  }
  std::byte* const start = gpu_ ? static_cast<std::byte*>(gpu_.get()) : host_;
  return Obtain(lease_, rdmareg_register, party.client(), start + kMargin, size, &how);
}

absl::Status TestMemory::Release() {
  rdmareg_lease* const lease = lease_.release();
  const rdmareg_reason reason = rdmareg_release(lease);
  if (reason == RDMAREG_BUSY) lease_.reset(lease);
  return Check(reason);
}

// The standard fixes this generator's output, so both hosts make the same bytes.
std::string TestMemory::Image(uint64_t seed) const {
  std::string image(size_ + 2 * kMargin, kCanary);
  std::minstd_rand generator(seed + 1);
  for (char& byte : std::span(image).subspan(kMargin, size_))
    byte = static_cast<char>(generator() >> 8);
  return image;
}

absl::Status TestMemory::Fill(uint64_t seed) {
  const std::string image = Image(seed);
  if (gpu_) return Check(rdmareg_gpu_copy(gpu_.get(), image.data(), image.size(), nullptr));
  std::memcpy(host_, image.data(), image.size());
  return absl::OkStatus();
}

absl::Status TestMemory::Compare(uint64_t seed) const {
  const std::string expected = Image(seed);
  std::string copy;
  if (gpu_) {
    // A staged read has been copied in by its completion.
    if (lease_ && !staged_)
      RETURN_IF_ERROR(Check(rdmareg_sync(lease(), RDMAREG_SYNC_FROM_PEER, nullptr)));
    copy.resize(expected.size());
    RETURN_IF_ERROR(Check(rdmareg_gpu_copy(copy.data(), gpu_.get(), copy.size(), nullptr)));
  }
  const char* const found = gpu_ ? copy.data() : reinterpret_cast<const char*>(host_);
  const auto [wanted, got] = std::mismatch(expected.begin(), expected.end(), found);
  if (wanted == expected.end()) return absl::OkStatus();
  return Error(Reason::kDevice, "the byte at offset %d of %d is %#04x instead of %#04x",
               got - found - static_cast<ptrdiff_t>(kMargin), size_, static_cast<uint8_t>(*got),
               static_cast<uint8_t>(*wanted));
}

absl::StatusOr<std::string> TestMemory::Describe() const {
  RemoteMemory remote;
  RETURN_IF_ERROR(Obtain(remote, rdmareg_remote_from_lease, lease(), nullptr));
  return ToText(remote.get(), rdmareg_remote_serialize);
}

absl::StatusOr<RemoteMemory> ParseRemote(const std::string& text) {
  const std::string bytes = ToBytes(text);
  RemoteMemory remote;
  RETURN_IF_ERROR(Obtain(remote, rdmareg_remote_parse, bytes.data(), bytes.size()));
  return remote;
}

absl::Status TestEndpoint::Create(const Party& party, const std::string& device) {
  const rdmareg_endpoint_options how{
      .size = sizeof how, .device = device.c_str(), .label = "selftest"};
  return Obtain(endpoint_, rdmareg_endpoint_create, party.client(), &how);
}

absl::StatusOr<std::string> TestEndpoint::Address() const {
  rdmareg_address address{.size = sizeof address};
  RETURN_IF_ERROR(Check(rdmareg_endpoint_address(get(), &address)));
  return ToText(&address, rdmareg_address_serialize);
}

absl::Status TestEndpoint::Connect(const std::string& address) {
  const std::string bytes = ToBytes(address);
  rdmareg_address peer{.size = sizeof peer};
  RETURN_IF_ERROR(Check(rdmareg_address_parse(bytes.data(), bytes.size(), &peer)));
  return Check(rdmareg_endpoint_connect(get(), &peer));
}

absl::Status TestEndpoint::Await(uint64_t tag) {
  rdmareg_completion done{};
  RETURN_IF_ERROR(Check(rdmareg_await(get(), tag, &done, 0)));
  if (done.reason == RDMAREG_OK) return absl::OkStatus();
  // The endpoint's first failure has the NIC's own words, for a bug report.
  rdmareg_endpoint_info info{.size = sizeof info};
  const bool explained =
      rdmareg_endpoint_query(get(), &info) == RDMAREG_OK && info.failure_reason == done.reason;
  return MakeError(static_cast<Reason>(done.reason), explained ? info.failure : done.message);
}

absl::StatusOr<std::unique_ptr<PlainEnd>> TestEndpoint::OpenPlain(uint64_t size) const {
  rdmareg_endpoint_info info{.size = sizeof info};
  RETURN_IF_ERROR(Check(rdmareg_endpoint_query(get(), &info)));
  return PlainEnd::Open(info.device, info.port, info.gid_index, size);
}

std::string TestEndpoint::DeviceOr(const std::string& selector) const {
  rdmareg_endpoint_info info{.size = sizeof info};
  return endpoint_ && rdmareg_endpoint_query(get(), &info) == RDMAREG_OK ? info.device : selector;
}

void TestEndpoint::Describe(Note& facts) const {
  rdmareg_address address{.size = sizeof address};
  rdmareg_endpoint_info info{.size = sizeof info};
  if (!endpoint_ || rdmareg_endpoint_address(get(), &address) != RDMAREG_OK ||
      rdmareg_endpoint_query(get(), &info) != RDMAREG_OK) {
    return;
  }
  IpAddress gid{};
  absl::c_copy(address.gid, gid.begin());
  facts["endpoint"] =
      absl::StrFormat("port %d, GID %d (%s), LID %d, path MTU %d", info.port, info.gid_index,
                      FormatIpAddress(gid), address.lid, info.path_mtu);
}

}  // namespace rdmareg::ctl
