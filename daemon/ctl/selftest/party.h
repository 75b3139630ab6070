// What each side of a self-test has: a client of its daemon, and for each trial memory and an
// endpoint.
#ifndef RDMAREG_DAEMON_CTL_SELFTEST_PARTY_H_
#define RDMAREG_DAEMON_CTL_SELFTEST_PARTY_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/mapping.h"
#include "base/unique_fd.h"
#include "daemon/ctl/library.h"
#include "daemon/ctl/selftest/channel.h"
#include "daemon/ctl/selftest/plain.h"

namespace rdmareg::ctl {

struct SelftestOptions {
  static constexpr uint64_t kLargest = 1 << 30;

  std::vector<std::string> devices;
  uint64_t size = 1 << 20;
  absl::Duration duration = absl::Milliseconds(500);  // Of each measurement.
  std::optional<int32_t> gpu;
  bool thorough = false;  // For --report.
};

class Party {
 public:
  static absl::StatusOr<Party> Join(const Context& context, const SelftestOptions& options);

  rdmareg_client* client() const { return client_.get(); }
  const SelftestOptions& options() const { return options_; }
  // Those asked for, or else all that are up.
  const std::vector<std::string>& devices() const { return devices_; }
  // The others, and why.
  const Note& skipped() const { return skipped_; }

  // The one of devices() that the daemon prefers for this GPU, by its position.
  absl::StatusOr<size_t> NearestTo(int32_t gpu) const;

  // For a bug report.
  Note DescribeHost() const;
  Note DescribeDevice(const std::string& name) const;

 private:
  absl::Status Connect(const std::string& directory, const Context& context);

  SelftestOptions options_;
  OwnedClient client_;
  Owned<const rdmareg_description, rdmareg_description_free> daemon_;
  std::vector<std::string> devices_;
  Note skipped_;
};

// "NVIDIA H100 80GB HBM3, runtime 13.0, driver 580.65.06", or empty.
std::string DescribeGpu(std::optional<int32_t> gpu);

// Host or GPU memory that stays readable after its lease. Canaries lie on both sides of the lease.
class TestMemory {
 public:
  struct Kind {
    std::optional<int32_t> gpu;  // Without one, it is in a memfd.
    bool staged = false;
    bool pinned = false;  // It is host memory that the library has pinned for the GPU.
  };

  // It starts with the pattern of seed 0.
  absl::Status Register(const Party& party, const std::string& device, uint64_t size,
                        uint32_t access, const Kind& kind);
  absl::Status Release();

  absl::Status Fill(uint64_t seed);
  absl::Status Compare(uint64_t seed) const;

  rdmareg_lease* lease() const { return lease_.get(); }
  absl::StatusOr<std::string> Describe() const;  // For ParseRemote().

 private:
  std::string Image(uint64_t seed) const;

  uint64_t size_ = 0;
  bool staged_ = false;
  std::byte* host_ = nullptr;
  Mapping mapping_;
  Owned<rdmareg_lease, rdmareg_release_deferred> pinned_;
  Owned<void, rdmareg_gpu_free> gpu_;
  Owned<rdmareg_lease, rdmareg_release_deferred> lease_;
};

// Sealed against shrinking.
absl::StatusOr<UniqueFd> NewMemfd(uint64_t size);

using RemoteMemory = Owned<rdmareg_remote, rdmareg_remote_free>;
absl::StatusOr<RemoteMemory> ParseRemote(const std::string& text);

class TestEndpoint {
 public:
  absl::Status Create(const Party& party, const std::string& device);
  absl::StatusOr<std::string> Address() const;  // For the other side's Connect().
  absl::Status Connect(const std::string& address);
  // Returns the operation's result.
  absl::Status Await(uint64_t tag);

  rdmareg_endpoint* get() const { return endpoint_.get(); }
  // A connection of this process's own, from the same port and GID.
  absl::StatusOr<std::unique_ptr<PlainEnd>> OpenPlain(uint64_t size) const;
  // Adds what it has chosen.
  void Describe(Note& facts) const;
  // The name of its NIC, which `selector` may have given by an address or an interface.
  std::string DeviceOr(const std::string& selector) const;

 private:
  Owned<rdmareg_endpoint, rdmareg_endpoint_close> endpoint_;
};

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_SELFTEST_PARTY_H_
