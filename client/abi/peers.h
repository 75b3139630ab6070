// The objects behind the handles of peers.h.
#ifndef RDMAREG_CLIENT_ABI_PEERS_H_
#define RDMAREG_CLIENT_ABI_PEERS_H_

#include <memory>

#include "client/abi/handles.h"
#include "client/peer/peer.h"
#include "client/peer/server.h"

namespace rdmareg::client {

// The object needs the client's service, so it must not be the last to go.
template <typename Object>
struct MemberHandle {
  std::shared_ptr<Client> client;
  std::shared_ptr<Object> object;
};

template <typename Handle>
requires requires(Handle handle) { handle.client; }
Result<Handle*> Unwrap(Handle* handle) {
  RDMAREG_TRY(NotNull(handle, "handle"));
  RDMAREG_TRY(handle->client->stamp().Check());
  return handle;
}

}  // namespace rdmareg::client

struct rdmareg_server : rdmareg::client::MemberHandle<rdmareg::client::peer::Server> {};

struct rdmareg_peer : rdmareg::client::MemberHandle<rdmareg::client::peer::Peer> {};

struct rdmareg_peer_transfer : rdmareg::client::MemberHandle<rdmareg::client::peer::Peer> {
  std::shared_ptr<rdmareg::client::peer::Transfer> transfer;
};

#endif  // RDMAREG_CLIENT_ABI_PEERS_H_
