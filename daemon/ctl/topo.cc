// rdmaregctl topo.
#include <nlohmann/json.hpp>

#include "daemon/ctl/command.h"
#include "daemon/ctl/library.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/table.h"
#include "daemon/device/topology.h"
#include "daemon/device/verbs/verbs_source.h"

namespace rdmareg::ctl {
namespace {

using Json = nlohmann::ordered_json;

struct Nic {
  std::string name;
  std::string pci_address;
  int numa_node;
};

// The host as the daemon sees it or, if there is none, as it would.
class View {
 public:
  explicit View(const Context& context) {
    if (!ConnectTo(ClientDirectory(context), context, client_).ok() &&
        !ConnectTo(OperatorDirectory(context), context, client_).ok()) {
      devices_ = VerbsSource({}).Scan().devices;
      return;
    }
    // The daemon has left a copy of its description, if it was given one.
    const std::string description = context.runtime_dir + "/topology.xml";
    unsetenv("HWLOC_XMLFILE");  // NOLINT(concurrency-mt-unsafe)
    if (Exists(description)) topology_ = std::make_unique<Topology>(description);
  }

  const Topology& topology() const { return *topology_; }

  // The default for the GPU at `near` comes first.
  absl::StatusOr<std::vector<Nic>> List(const std::string& near) const {
    std::vector<Nic> nics;
    if (!client_) {
      RETURN_IF_ERROR(Topology::CheckEnvironment());
      for (const auto& device : topology_->Nearest(near, devices_)) {
        nics.push_back({device->name(), device->caps().pci_address, device->caps().numa_node});
      }
      return nics;
    }
    Owned<const rdmareg_description, rdmareg_description_free> daemon;
    RETURN_IF_ERROR(Obtain(daemon, rdmareg_describe, client_.get(), near.c_str()));
    for (const rdmareg_device* device : DevicesOf(*daemon)) {
      nics.push_back({device->name, device->pci_address, device->numa_node});
    }
    return nics;
  }

 private:
  OwnedClient client_;
  DeviceList devices_;
  std::unique_ptr<Topology> topology_ = std::make_unique<Topology>();
};

absl::StatusOr<Json> LinksOf(int gpu, int count) {
  Json links = Json::array();
  for (int peer = 0; peer < count; ++peer) {
    rdmareg_gpu_link link{.size = sizeof link};
    RETURN_IF_ERROR(Check(rdmareg_gpu_get_link(gpu, peer, &link)));
    links.push_back({{"gpu", peer},
                     {"link", rdmareg_gpu_link_name(link.type)},
                     {"peer_access", link.peer_access != 0}});
  }
  return links;
}

absl::StatusOr<Json> Survey(const Context& context) {
  ASSIGN_OR_RETURN(const std::vector<rdmareg_gpu_info> gpus, ListGpus());
  const View view(context);
  const Topology& topology = view.topology();
  ASSIGN_OR_RETURN(const std::vector<Nic> nics, view.List(""));
  Json survey = {{"nics", Json::array()}, {"gpus", Json::array()}};
  for (const Nic& nic : nics) {
    const int node = nic.numa_node >= 0 ? nic.numa_node : topology.NumaNode(nic.pci_address);
    survey["nics"].push_back(
        {{"name", nic.name}, {"pci_address", nic.pci_address}, {"numa_node", node}});
  }

  const auto count = static_cast<int>(gpus.size());
  for (int index = 0; index < count; ++index) {
    const std::string address = gpus[index].pci_address;
    Json distances = Json::object();
    for (const Nic& nic : nics) {
      distances[nic.name] = NameOf(topology.Between(address, nic.pci_address));
    }
    ASSIGN_OR_RETURN(const std::vector<Nic> ranked, view.List(address));
    ASSIGN_OR_RETURN(const Json links, LinksOf(index, count));
    survey["gpus"].push_back({
        {"gpu", index},
        {"name", std::string(gpus[index].name)},
        {"pci_address", address},
        {"numa_node", topology.NumaNode(address)},
        {"nearest_nic", ranked.empty() ? "" : ranked.front().name},
        {"distances", distances},
        {"peers", links},
    });
  }
  return survey;
}

constexpr char kDistanceLegend[] = R"(
* the NIC that is chosen by default. Traffic crosses, from best to worst:
  switch       at most one PCIe switch
  switches     several PCIe switches
  host_bridge  a host bridge
  node         the link between host bridges of one NUMA node
  package      the link between NUMA nodes of one socket
  system       the link between sockets
)";

std::string Render(const Json& survey) {
  const auto text = [](const Json& object, const char* key) {
    return object[key].get<std::string>();
  };
  const auto node = [](const Json& device) {
    return device["numa_node"] < 0 ? "" : device["numa_node"].dump();
  };
  const auto label = [](const Json& gpu) { return "gpu" + gpu["gpu"].dump(); };

  Table devices({"DEVICE", "PCI", ">NUMA", "MODEL"});
  std::vector<std::string> nic_headings = {"TO NIC"};
  std::vector<std::string> gpu_headings = {"TO GPU"};
  for (const Json& gpu : survey["gpus"]) {
    devices.Add(label(gpu), text(gpu, "pci_address"), node(gpu), text(gpu, "name"));
    gpu_headings.push_back(label(gpu));
  }
  for (const Json& nic : survey["nics"]) {
    devices.Add(text(nic, "name"), text(nic, "pci_address"), node(nic), "");
    nic_headings.push_back(text(nic, "name"));
  }

  Table to_nics(nic_headings);
  Table to_gpus(gpu_headings);
  for (const Json& gpu : survey["gpus"]) {
    std::vector<std::string> row = {label(gpu)};
    for (const auto& nic : gpu["distances"].items()) {
      row.push_back(nic.value().get<std::string>() + (gpu["nearest_nic"] == nic.key() ? "*" : ""));
    }
    to_nics.AddRow(row);
    row = {label(gpu)};
    for (const Json& peer : gpu["peers"]) {
      const bool self = peer["gpu"] == gpu["gpu"];
      row.push_back(self ? "" : text(peer, "link") + (peer["peer_access"] == true ? "+" : ""));
    }
    to_gpus.AddRow(row);
  }

  std::string out = devices.ToString();
  if (survey["nics"].empty()) out += "\nThere is no usable NIC; `rdmaregctl doctor` says why.\n";
  if (survey["gpus"].empty()) out += "\nThere is no usable GPU; `rdmaregctl doctor` says why.\n";
  if (!survey["gpus"].empty() && !survey["nics"].empty()) {
    absl::StrAppend(&out, "\n", to_nics.ToString(), kDistanceLegend);
  }
  if (survey["gpus"].size() > 1) {
    absl::StrAppend(&out, "\n", to_gpus.ToString(), "\n+ with peer access\n");
  }
  return out;
}

}  // namespace

void AddTopo(Command root) {
  root.Add("topo", "Show how near each GPU is to each NIC and to the other GPUs",
           [](const Context& context) { return Show(context, Survey(context), Render); });
}

}  // namespace rdmareg::ctl
