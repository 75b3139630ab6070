#include "client/python/binding/peers.h"

#include "client/python/binding/pages.h"

namespace rdmareg::python {
namespace {

using HostPort = Text<"the address">;
using OfferName = Text<"the offer's name">;

// Its free is quick, so it keeps the GIL.
template <typename T, void (*kFree)(T*)>
struct Quick {
  ~Quick() { kFree(raw); }

  T* raw = nullptr;
};

struct Transfer : Quick<rdmareg_peer_transfer, rdmareg_peer_transfer_free> {
  static constexpr char kName[] = "rdmareg._native.Transfer";
};

template <typename T, auto kFunction>
Ref Open(Handle<Client>& client, HostPort& address, Optional<Bytes<"the secret">>& secret,
         Flag& no_tcp, Flag& insecure, Unsigned<uint32_t, "queue_pairs", RDMAREG_INVALID>& pairs,
         Time<"retry">& retry) {
  const rdmareg_peer_options options = {
      .size = sizeof options,
      .secret = *secret,
      .secret_length = secret.value.size(),
      .flags = no_tcp.As(RDMAREG_PEER_NO_TCP) | insecure.As(RDMAREG_PEER_INSECURE),
      .queue_pairs = *pairs,
      .retry_ms = *retry};
  auto made = Handle<T>::New();
  if (!made || !Call(kFunction, *client, *address, &options, &made->raw)) return Raised();
  return made;
}

// Closing a parent's server or peer does nothing.
template <typename T, auto kFunction>
bool ShutDown(Handle<T>& handle) {
  const rdmareg_reason reason = Try(kFunction, *handle);
  return Check(reason == RDMAREG_FORKED ? RDMAREG_OK : reason);
}

template <typename T, typename Out, auto kFunction>
Ref Get(Handle<T>& handle) {
  Out out{};
  if (!Call(kFunction, *handle, &out)) return Raised();
  return Value(out);
}

// Servers

bool Offer(Handle<Server>& server, OfferName& name, Each<BorrowedLease>& leases,
           Each<Text<"a key">>& keys, Unsigned<uint32_t, "the shape">& shape, Access& access) {
  std::vector<rdmareg_lease*> handles;
  for (const BorrowedLease& lease : leases) handles.push_back(*lease);
  std::vector<const char*> texts;
  for (const auto& key : keys) texts.push_back(*key);
  const rdmareg_offer_options options = {.size = sizeof options,
                                         .keys = texts.empty() ? nullptr : texts.data(),
                                         .shape = *shape,
                                         .access = *access};
  return Call(rdmareg_server_offer, *server, *name, handles.data(), handles.size(), &options);
}

// With a timeout of 0 it gives None if there is no notice.
Ref TakeNotice(Handle<Server>& server, Timeout& timeout) {
  Quick<const rdmareg_notice, rdmareg_notice_free> notice;
  const auto wait = [&](uint32_t milliseconds) {
    return Try(rdmareg_server_next_notice, *server, milliseconds, &notice.raw);
  };
  if (!Check(timeout.zero() ? Try(rdmareg_server_poll_notice, *server, &notice.raw)
                            : timeout.Spend(wait))) {
    return Raised();
  }
  if (notice.raw == nullptr) return None();
  return Make("Notice", {{"data", BytesOf(notice.raw->data, notice.raw->length)},
                         {"peer", notice.raw->peer}});
}

// Peers

Ref LookUp(Handle<Peer>& peer, OfferName& name) {
  Quick<const rdmareg_offer, rdmareg_offer_free> offer;
  if (!Call(rdmareg_peer_lookup, *peer, *name, &offer.raw)) return Raised();
  size_t index = 0;
  const auto part = [&](const char* key) -> Ref {
    auto remote = Handle<Remote>::New();
    if (!remote || !Check(rdmareg_offer_remote(offer.raw, index++, &remote->raw))) return Raised();
    return Tuple({key, remote});
  };
  return Tuple({offer.raw->shape, List(std::span(offer.raw->keys, offer.raw->count), part)});
}

Ref Offers(Handle<Peer>& peer) {
  Quick<const rdmareg_offer_list, rdmareg_offer_list_free> list;
  if (!Call(rdmareg_peer_offers, *peer, &list.raw)) return Raised();
  return List(std::span(list.raw->names, list.raw->count));
}

bool Notify(Handle<Peer>& peer, Bytes<"a notice">& data, Timeout& timeout) {
  return Call(rdmareg_peer_notify, *peer, *data, data.size(), *timeout);
}

Ref RailOf(const rdmareg_rail* rail) {
  const char* const state =
      NameOf(rail->state,
             {{RDMAREG_RAIL_UP, "up"}, {RDMAREG_RAIL_DOWN, "down"}, {RDMAREG_RAIL_IDLE, "idle"}});
  return Make("Rail", {{"kind", rail->kind == RDMAREG_RAIL_TCP ? "tcp" : "rdma"},
                       {"device", rail->device},
                       {"peer_device", rail->peer_device},
                       {"state", state},
                       {"bytes", rail->bytes},
                       {"message", rail->message}});
}

Ref Describe(Handle<Peer>& peer) {
  Quick<const rdmareg_peer_info, rdmareg_peer_info_free> info;
  if (!Call(rdmareg_peer_describe, *peer, &info.raw)) return Raised();
  return Tuple({info.raw->id, List(std::span(info.raw->rails, info.raw->rail_count), RailOf)});
}

// Transfers

Ref Post(Handle<Peer>& peer, Unsigned<uint32_t, "the opcode">& opcode, Each<Pages>& lists,
         Optional<Bytes<"a notice">>& notice, Stream& stream, Event& event, Timeout& timeout) {
  const std::vector<rdmareg_pages> pages = Pages::ForC(lists);
  const rdmareg_transfer asked = {.size = sizeof asked,
                                  .opcode = *opcode,
                                  .lists = pages.data(),
                                  .list_count = pages.size(),
                                  .notice = *notice,
                                  .notice_length = notice.value.size(),
                                  .stream = *stream,
                                  .event = *event,
                                  .timeout_ms = *timeout};
  auto transfer = Handle<Transfer>::New();
  if (!transfer || !Call(rdmareg_peer_post, *peer, &asked, &transfer->raw)) return Raised();
  return transfer;
}

// None while it is under way.
Ref Test(Handle<Transfer>& transfer) {
  auto result = Sized<rdmareg_transfer_result>();
  if (!Check(rdmareg_peer_transfer_test(*transfer, &result))) return Raised();
  return result.ended == 0 ? None() : Tuple({result.bytes, ErrorOf(result.reason, result.message)});
}

Ref Wait(Handle<Transfer>& transfer, Timeout& timeout) {
  auto result = Sized<rdmareg_transfer_result>();
  const auto wait = [&](uint32_t milliseconds) {
    return Try(rdmareg_peer_transfer_wait, *transfer, &result, milliseconds);
  };
  return Check(timeout.Spend(wait)) ? Test(transfer) : Raised();
}

}  // namespace

bool AddPeers(PyObject* module) {
  static PyMethodDef functions[] = {
      Bind<Open<Server, rdmareg_listen>>("listen"),
      Bind<ShutDown<Server, rdmareg_server_shut_down>>("server_shut_down"),
      Bind<Get<Server, const char*, rdmareg_server_address>>("server_address"),
      Bind<Get<Server, int, rdmareg_server_fd>>("server_fd"),
      Bind<Offer>("server_offer"),
      Bind<Forward<rdmareg_server_withdraw, Handle<Server>, OfferName>>("server_withdraw"),
      Bind<TakeNotice>("server_take_notice"),
      Bind<Open<Peer, rdmareg_dial>>("dial"),
      Bind<ShutDown<Peer, rdmareg_peer_shut_down>>("peer_shut_down"),
      Bind<Get<Peer, int, rdmareg_peer_fd>>("peer_fd"),
      Bind<LookUp>("peer_lookup"),
      Bind<Offers>("peer_offers"),
      Bind<Notify>("peer_notify"),
      Bind<Describe>("peer_describe"),
      Bind<Post>("peer_post"),
      Bind<Test>("transfer_test"),
      Bind<Wait>("transfer_wait"),
      Bind<Forward<rdmareg_peer_transfer_cancel, Handle<Transfer>>>("transfer_cancel"),
      {}};
  return Handle<Server>::Define() && Handle<Peer>::Define() && Handle<Transfer>::Define() &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
