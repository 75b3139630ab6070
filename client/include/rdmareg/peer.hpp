// What peers exchange. transfer.h describes each call.
#ifndef RDMAREG_PEER_HPP_
#define RDMAREG_PEER_HPP_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "rdmareg/lease.hpp"
#include "rdmareg/result.hpp"
#include "rdmareg/transfer.h"

namespace rdmareg {
inline namespace api1 {
namespace detail {

template <typename Function, typename Value>
Result<std::string> Serialize(Function function, const Value* value) {
  size_t length = 0;
  function(value, nullptr, 0, &length);
  std::string bytes(length, '\0');
  const rdmareg_reason reason = function(value, bytes.data(), bytes.size(), &length);
  return Result<std::string>::Of(reason, bytes);
}

}  // namespace detail

struct Address : rdmareg_address {
  Address() : rdmareg_address(detail::Sized<rdmareg_address>()) {}

  // Of a plain verbs peer on RoCE.
  static Result<Address> FromIp(const std::string& ip, uint32_t qp_number, uint32_t psn = 0) {
    Address address;
    address.qp_number = qp_number;
    address.psn = psn;
    return detail::Obtain<Address>(
        [&](auto* out) { return rdmareg_address_set_ip(out, ip.c_str()); }, address);
  }

  static Result<Address> Parse(std::string_view bytes) {
    return detail::Obtain<Address>(
        [&](auto* out) { return rdmareg_address_parse(bytes.data(), bytes.size(), out); },
        Address());
  }
  Result<std::string> Serialize() const {
    return detail::Serialize(rdmareg_address_serialize, this);
  }
};

// Owns a remote descriptor. An empty one serves for operations of no bytes.
class Remote {
 public:
  Remote() = default;
  explicit Remote(rdmareg_remote* handle) : handle_(handle) {}

  static Result<Remote> Of(const Lease& lease, const std::string& device = {}) {
    return From(rdmareg_remote_from_lease, lease.get(), detail::OrNull(device));
  }
  // Of a plain verbs peer.
  static Result<Remote> FromSegments(const std::vector<rdmareg_segment>& segments,
                                     uint32_t access) {
    return From(rdmareg_remote_from_segments, segments.data(), segments.size(), access);
  }

  static Result<Remote> Parse(std::string_view bytes) {
    return From(rdmareg_remote_parse, bytes.data(), bytes.size());
  }
  Result<std::string> Serialize() const {
    return detail::Serialize(rdmareg_remote_serialize, get());
  }

  const rdmareg_remote* get() const { return handle_.get(); }

  // All zeros for an empty one.
  rdmareg_remote_info info() const {
    auto info = detail::Sized<rdmareg_remote_info>();
    rdmareg_remote_get_info(get(), &info);
    return info;
  }

 private:
  template <typename Function, typename... Arguments>
  static Result<Remote> From(Function function, Arguments... arguments) {
    return detail::Obtain<Remote, rdmareg_remote*>(
        [&](auto* out) { return function(arguments..., out); });
  }

  detail::Handle<rdmareg_remote, rdmareg_remote_free> handle_;
};

}  // namespace api1
}  // namespace rdmareg

#endif  // RDMAREG_PEER_HPP_
