// The daemon's values as the messages of common.proto.
#ifndef RDMAREG_DAEMON_API_MESSAGES_H_
#define RDMAREG_DAEMON_API_MESSAGES_H_

#include "absl/status/status.h"
#include "daemon/device/device_set.h"
#include "daemon/memory/lease.h"
#include "daemon/session/host.h"
#include "daemon/tenant/quota.h"
#include "proto/common.pb.h"

namespace rdmareg {

void Fill(const absl::Status& status, v1::Error& message);
void Fill(const Lease& lease, v1::Lease& message);
void Fill(const Host& host, const Device& device, v1::Device& message);
void Fill(const SkippedDevice& device, v1::SkippedDevice& message);
void Fill(const Quota& quota, google::protobuf::RepeatedPtrField<v1::Usage>& usage);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_API_MESSAGES_H_
