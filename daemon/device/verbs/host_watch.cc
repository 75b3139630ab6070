#include "daemon/device/verbs/host_watch.h"

#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/inotify.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <string_view>
#include <utility>

namespace rdmareg {
namespace {

UniqueFd Subscribe(int protocol, uint32_t groups) {
  UniqueFd fd(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol));
  const sockaddr_nl address{.nl_family = AF_NETLINK, .nl_groups = groups};
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) fd.Reset();
  return fd;
}

// Calls `take` with all that can be read now, and with nothing where messages have been lost.
template <typename Take>
void Drain(const UniqueFd& fd, Take take) {
  std::array<char, 8192> buffer{};
  while (fd) {
    const ssize_t size = read(fd.get(), buffer.data(), buffer.size());
    if (size <= 0 && (size == 0 || errno != ENOBUFS)) return;
    take(std::string_view(buffer.data(), size < 0 ? 0 : size));
  }
}

template <typename T>
T ReadAt(std::string_view bytes, size_t offset) {
  T value{};
  if (offset + sizeof(T) <= bytes.size()) std::memcpy(&value, &bytes[offset], sizeof(T));
  return value;
}

}  // namespace

HostWatch::HostWatch(std::string dev)
    : dev_(std::move(dev)),
      nodes_(inotify_init1(IN_CLOEXEC | IN_NONBLOCK)),
      uevents_(Subscribe(NETLINK_KOBJECT_UEVENT, 1)),
      links_(Subscribe(NETLINK_ROUTE, RTMGRP_LINK)),
      dev_watch_(inotify_add_watch(nodes_.get(), dev_.c_str(), IN_CREATE | IN_MOVED_TO)) {
  WatchNodes();
}

void HostWatch::WatchNodes() {
  inotify_add_watch(nodes_.get(), (dev_ + "/infiniband").c_str(),
                    IN_CREATE | IN_DELETE | IN_ATTRIB | IN_MOVE);
}

bool HostWatch::NodesChanged() {
  bool changed = false;
  Drain(nodes_, [&](std::string_view events) {
    while (events.size() >= sizeof(inotify_event)) {
      const int watch = ReadAt<int>(events, offsetof(inotify_event, wd));
      const auto length = ReadAt<uint32_t>(events, offsetof(inotify_event, len));
      changed |= watch != dev_watch_ ||
                 events.substr(sizeof(inotify_event), length).starts_with("infiniband");
      events.remove_prefix(sizeof(inotify_event) + length);
    }
  });
  if (changed) WatchNodes();  // The directory comes with the first NIC and goes with the last.
  return changed;
}

bool HostWatch::DevicesChanged() {
  bool changed = NodesChanged();
  Drain(uevents_, [&](std::string_view event) {
    changed |= event.empty() || event.find("SUBSYSTEM=infiniband") != std::string_view::npos;
  });
  return changed;
}

std::vector<std::string> HostWatch::ChangedInterfaces() {
  std::vector<std::string> names;
  Drain(links_, [&](std::string_view message) {
    std::array<char, IF_NAMESIZE> name{};
    const auto link = ReadAt<ifinfomsg>(message, NLMSG_HDRLEN);
    if (message.empty() || if_indextoname(link.ifi_index, name.data()) != nullptr) {
      names.emplace_back(name.data());
    }
  });
  return names;
}

}  // namespace rdmareg
