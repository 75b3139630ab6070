// Servers and peers. Each handle is valid for its object's whole life, as a client's is.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_PEERS_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_PEERS_H_

#include "client/python/binding/arguments.h"

namespace rdmareg::python {

struct Server : Owned<rdmareg_server, rdmareg_server_close> {
  static constexpr char kName[] = "rdmareg._native.Server";
};

struct Peer : Owned<rdmareg_peer, rdmareg_peer_close> {
  static constexpr char kName[] = "rdmareg._native.Peer";
};

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_PEERS_H_
