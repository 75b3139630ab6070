// The methods of endpoints.proto.
#ifndef RDMAREG_CLIENT_TRANSFER_CALLS_H_
#define RDMAREG_CLIENT_TRANSFER_CALLS_H_

#include "client/wire/message.h"
#include "proto/endpoints.pb-c.h"

namespace rdmareg::client {

inline const Method<Rdmareg__V1__CreateQueueResponse> kCreateQueue = {
    "/rdmareg.v1.Endpoints/CreateQueue", &rdmareg__v1__create_queue_response__descriptor};
inline const Method<Rdmareg__V1__CloseQueueResponse> kCloseQueue = {
    "/rdmareg.v1.Endpoints/CloseQueue", &rdmareg__v1__close_queue_response__descriptor};
inline const Method<Rdmareg__V1__CreateEndpointResponse> kCreateEndpoint = {
    "/rdmareg.v1.Endpoints/CreateEndpoint", &rdmareg__v1__create_endpoint_response__descriptor};
inline const Method<Rdmareg__V1__Endpoint> kConnectEndpoint = {
    "/rdmareg.v1.Endpoints/ConnectEndpoint", &rdmareg__v1__endpoint__descriptor};
inline const Method<Rdmareg__V1__Endpoint> kResetEndpoint = {"/rdmareg.v1.Endpoints/ResetEndpoint",
                                                             &rdmareg__v1__endpoint__descriptor};
inline const Method<Rdmareg__V1__Endpoint> kQueryEndpoint = {"/rdmareg.v1.Endpoints/QueryEndpoint",
                                                             &rdmareg__v1__endpoint__descriptor};
inline const Method<Rdmareg__V1__CloseEndpointResponse> kCloseEndpoint = {
    "/rdmareg.v1.Endpoints/CloseEndpoint", &rdmareg__v1__close_endpoint_response__descriptor};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_CALLS_H_
