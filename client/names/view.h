#ifndef RDMAREG_CLIENT_NAMES_VIEW_H_
#define RDMAREG_CLIENT_NAMES_VIEW_H_

#include <vector>

#include "proto/names.pb-c.h"
#include "rdmareg/names.h"

namespace rdmareg::client::names {

inline uint32_t KindOf(const Rdmareg__V1__NamePart& part) {
  if (part.gpu[0] == '\0') return RDMAREG_PART_HOST;
  return part.ipc_handle.len == 0 ? RDMAREG_PART_GPU : RDMAREG_PART_IPC;
}

// A message as the C ABI shows it. It points into the message.
class View : public rdmareg_name_info {
 public:
  explicit View(const Rdmareg__V1__Name& message)
      : rdmareg_name_info{.name = message.name,
                          .version = message.version,
                          .metadata = message.metadata.data,
                          .metadata_length = message.metadata.len,
                          .ttl_ms = message.ttl_ms,
                          .age_ms = message.age_ms,
                          .expires_in_ms = message.expires_in_ms,
                          .leases = message.leases,
                          .access = message.access,
                          .stored = static_cast<uint32_t>(message.stored),
                          .part_count = message.n_parts,
                          .devices = message.devices,
                          .device_count = message.n_devices,
                          .endpoints = message.endpoints,
                          .endpoint_count = message.n_endpoints},
        parts_(message.n_parts) {
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Rdmareg__V1__NamePart& part = *message.parts[i];
      parts_[i] = {.length = part.length, .gpu = part.gpu, .kind = KindOf(part)};
      pointers_.push_back(&parts_[i]);
    }
    parts = pointers_.data();
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;

 private:
  std::vector<rdmareg_name_part> parts_;
  std::vector<const rdmareg_name_part*> pointers_;
};

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_VIEW_H_
