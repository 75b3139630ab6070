// What every Device must do. It runs on soft, or on the device that $RDMAREG_TEST_DEVICE names.
#ifndef RDMAREG_TESTS_DAEMON_DEVICE_CONFORMANCE_H_
#define RDMAREG_TESTS_DAEMON_DEVICE_CONFORMANCE_H_

#include <cstdlib>
#include <memory>

#include "tests/daemon/device/support.h"

namespace rdmareg {

// Where a provider departs from the rest. docs/devices.md has the same table.
struct Quirks {
  bool silent_responder = false;  // A queue pair that refuses a request raises no event.
  bool early_slots = false;       // A send's slot is free before its completion is polled.
  WorkStatus bad_source = WorkStatus::kLocalProtection;  // Of a write from a bad local range.
};

inline Quirks QuirksOf(const Device& device) {
  if (device.caps().provider != "rxe") return {};
  return {.silent_responder = true, .early_slots = true, .bad_source = WorkStatus::kFlushed};
}

class DescriptorCheck : public testing::Test {
 protected:
  ~DescriptorCheck() override { EXPECT_EQ(OpenDescriptors(), descriptors_); }

 private:
  const size_t descriptors_ = OpenDescriptors();
};

// Two tenants on one device: `local` belongs to `requester`, and `remote` to `responder`.
class Conformance : public DescriptorCheck {
 protected:
  static constexpr uint32_t kSize = 256 << 10;

  static std::string DeviceName() {
    const char* const name = std::getenv("RDMAREG_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
    return name == nullptr ? "soft" : name;
  }

  explicit Conformance(Transport transport = Transport::kRc)
      : requester(ours, {.transport = transport}),
        responder(theirs, {.transport = transport, .tag = 77}) {}

  SendRequest Write(const std::vector<Sge>& from, uint64_t offset = 0) const {
    return OneSided(Opcode::kWrite, from, remote, offset);
  }

  WatchedSet set{Must(DeviceSet::Open({DeviceName()}))};
  const std::shared_ptr<Device> device = set->devices().front();
  const Quirks quirks = QuirksOf(*device);
  const std::shared_ptr<Domain> ours = Must(device->CreateDomain());
  const std::shared_ptr<Domain> theirs = Must(device->CreateDomain());
  Memory local{*ours, kSize};
  Memory remote{*theirs, kSize};
  End requester;
  End responder;
};

}  // namespace rdmareg

#endif  // RDMAREG_TESTS_DAEMON_DEVICE_CONFORMANCE_H_
