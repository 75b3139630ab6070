#ifndef RDMAREG_CLIENT_NAMES_MANIFEST_SOURCE_H_
#define RDMAREG_CLIENT_NAMES_MANIFEST_SOURCE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "client/names/leases.h"
#include "client/names/manifest.h"
#include "client/names/pull.h"
#include "client/transfer/endpoint.h"

namespace rdmareg::client::names {

// Reads what a manifest describes, through an endpoint that is connected to its host. It uses no
// CPU there, since even a check is an RDMA read, of the stamp.
class ManifestSource final : public Source {
 public:
  // `timeout_ms` is for each Fetch.
  ManifestSource(Endpoint& endpoint, const Manifest& manifest, uint32_t timeout_ms);

  Status Check() override;
  Status Fetch(std::span<const Read> reads) override;

 private:
  void Withdraw(uint64_t tag, bool late);

  Endpoint& endpoint_;
  const uint64_t epoch_;
  const uint32_t timeout_ms_;
  std::vector<Remote> remotes_;  // Of the parts, and then of the stamp.
  Leases stamp_;
};

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_MANIFEST_SOURCE_H_
