// Copying names from other hosts. pull.h describes each call.
#ifndef RDMAREG_PULL_HPP_
#define RDMAREG_PULL_HPP_

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "rdmareg/names.hpp"
#include "rdmareg/peers.hpp"
#include "rdmareg/pull.h"

namespace rdmareg {
inline namespace api1 {

// Empty and zero mean the defaults of the C struct.
struct PullOptions {
  std::string name{};
  uint32_t flags = 0;  // RDMAREG_PULL_*
  NameOptions copy{RDMAREG_ACCESS_REMOTE_READ};
  uint64_t instance = 0;
  std::vector<const char*> tensors{};
  // It returns false to cancel the pull, and must not throw.
  std::function<bool(uint64_t done, uint64_t total)> progress{};
  uint64_t chunk_bytes = 0;
  uint64_t seen = 0;
  std::chrono::milliseconds wait{};
  std::chrono::milliseconds timeout{};
};

namespace detail {

// `function` takes `arguments`, then the options and the place for the lease.
template <typename Function, typename... Arguments>
Result<NamedLease> Pull(const PullOptions& options, Function function, Arguments... arguments) {
  rdmareg_name_options copy = options.copy.ToC();
  if (copy.metadata_length == 0) copy.metadata = nullptr;
  auto raw = Sized<rdmareg_pull_options>();
  raw.name = OrNull(options.name);
  raw.copy = &copy;
  raw.instance = options.instance;
  raw.tensors = options.tensors.data();
  raw.tensor_count = options.tensors.size();
  raw.progress = [](uint64_t done, uint64_t total, void* context) {
    const auto& progress = static_cast<const PullOptions*>(context)->progress;
    return progress && !progress(done, total) ? 1 : 0;
  };
  raw.context = const_cast<PullOptions*>(&options);
  raw.chunk_bytes = options.chunk_bytes;
  raw.seen = options.seen;
  raw.wait_ms = ClampedMs(options.wait);
  raw.timeout_ms = ClampedMs(options.timeout);
  raw.flags = options.flags;
  return Obtain<NamedLease, rdmareg_lease*>(
      [&](auto* out) { return function(arguments..., &raw, out); });
}

}  // namespace detail

inline Status OfferNames(Server& server, const std::string& pattern = {}) {
  return Status::Of(rdmareg_server_offer_names(server.get(), detail::OrNull(pattern)));
}

inline Result<NamedLease> Pull(Peer& peer, const std::string& name,
                               const PullOptions& options = {}) {
  return detail::Pull(options, rdmareg_peer_pull, peer.get(), name.c_str());
}

class Manifest {
 public:
  Manifest() = default;
  explicit Manifest(const rdmareg_manifest* handle) : handle_(handle) {}

  static Result<Manifest> Of(Client& client, const std::string& name,
                             const std::string& device = {}) {
    return detail::Obtain<Manifest, const rdmareg_manifest*>([&](auto* out) {
      return rdmareg_name_manifest(client.get(), name.c_str(), detail::OrNull(device), out);
    });
  }
  static Result<Manifest> Parse(std::string_view text) {
    return detail::Obtain<Manifest, const rdmareg_manifest*>(
        [&](auto* out) { return rdmareg_manifest_parse(text.data(), text.size(), out); });
  }

  const rdmareg_manifest* get() const { return handle_.get(); }

  Result<std::string> Serialize() const {
    size_t length = 0;
    rdmareg_manifest_serialize(get(), nullptr, 0, &length);
    std::string text(length, '\0');
    const rdmareg_reason reason = rdmareg_manifest_serialize(get(), text.data(), length, &length);
    return Result<std::string>::Of(reason, std::move(text));
  }

 private:
  detail::Handle<const rdmareg_manifest, rdmareg_manifest_free> handle_;
};

inline Result<NamedLease> Pull(Endpoint& endpoint, const Manifest& manifest,
                               const PullOptions& options = {}) {
  return detail::Pull(options, rdmareg_pull, endpoint.get(), manifest.get());
}

}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_PULL_HPP_
