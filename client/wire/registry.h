// The calls of the Registry service.
#ifndef RDMAREG_CLIENT_WIRE_REGISTRY_H_
#define RDMAREG_CLIENT_WIRE_REGISTRY_H_

#include "client/wire/message.h"
#include "proto/registry.pb-c.h"

namespace rdmareg::client {

inline constexpr Method<Rdmareg__V1__DescribeResponse> kDescribe{
    "/rdmareg.v1.Registry/Describe", &rdmareg__v1__describe_response__descriptor};
inline constexpr Method<Rdmareg__V1__RegisterResponse> kRegister{
    "/rdmareg.v1.Registry/Register", &rdmareg__v1__register_response__descriptor};
inline constexpr Method<Rdmareg__V1__ReleaseResponse> kRelease{
    "/rdmareg.v1.Registry/Release", &rdmareg__v1__release_response__descriptor};
inline constexpr Method<Rdmareg__V1__TakeEventsResponse> kTakeEvents{
    "/rdmareg.v1.Registry/TakeEvents", &rdmareg__v1__take_events_response__descriptor};

inline Rdmareg__V1__ReleaseRequest ReleaseRequestFor(std::span<const uint64_t> leases, bool defer) {
  Rdmareg__V1__ReleaseRequest request = RDMAREG__V1__RELEASE_REQUEST__INIT;
  request.n_leases = leases.size();
  request.leases = const_cast<uint64_t*>(leases.data());
  request.defer = defer;
  return request;
}

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_REGISTRY_H_
