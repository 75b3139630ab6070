// The C ABI: a name's keys and endpoints, for its peers.
#include <optional>
#include <vector>

#include "client/abi/transfer.h"
#include "client/names/calls.h"
#include "client/names/view.h"
#include "proto/peer_formats.h"

namespace rdmareg::client::names {
namespace {

struct Exported : rdmareg_name_keys {
  ~Exported() {
    for (rdmareg_remote* remote : remotes) rdmareg_remote_free(remote);
  }

  // Appends the remote descriptor of a lease.
  Status Add(const Rdmareg__V1__Lease* lease, const char* device) {
    RDMAREG_ASSIGN(const Keys keys, Keys::Parse(lease));
    RDMAREG_ASSIGN(const Placement* const placement, keys.On(device));
    proto::RemoteMemory memory{
        .access = keys.access & ~kLocalWrite,
        .path = static_cast<uint32_t>(keys.dmabuf ? Path::kDmabuf : Path::kMemfd),
        .epoch = epoch};
    for (const rdmareg_segment& segment : placement->segments) {
      memory.segments.push_back({segment.address, segment.length, segment.rkey});
    }
    const std::string bytes = proto::Encode(memory);
    const rdmareg_reason parsed =
        rdmareg_remote_parse(bytes.data(), bytes.size(), &remotes.emplace_back());
    return parsed == RDMAREG_OK ? Status() : Incomplete();
  }

  Reply<Rdmareg__V1__ExportNameResponse> reply;
  std::optional<View> view;
  std::vector<rdmareg_remote*> remotes;  // The parts', then the stamp's.
};

Result<std::unique_ptr<Exported>> Export(Connection& connection, const char* name,
                                         const char* device) {
  Rdmareg__V1__NameRequest request = RDMAREG__V1__NAME_REQUEST__INIT;
  RDMAREG_ASSIGN(request.name, NameField(name));
  auto made = std::make_unique<Exported>();
  RDMAREG_ASSIGN(made->reply, connection.Call(kExport, request.base));
  const Rdmareg__V1__ExportNameResponse& reply = *made->reply;
  if (reply.name == nullptr || reply.name->n_parts != reply.n_parts) return Incomplete();
  made->info = &made->view.emplace(*reply.name);
  made->epoch = connection.epoch();
  for (size_t i = 0; i < reply.n_parts; ++i) RDMAREG_TRY(made->Add(reply.parts[i], device));
  RDMAREG_TRY(made->Add(reply.stamp, device));
  made->parts = made->remotes.data();
  made->stamp = made->remotes.back();
  return made;
}

Result<Rdmareg__V1__KeptEndpointRequest> About(const char* name, uint64_t id) {
  Rdmareg__V1__KeptEndpointRequest request = RDMAREG__V1__KEPT_ENDPOINT_REQUEST__INIT;
  RDMAREG_ASSIGN(request.name, NameField(name));
  request.endpoint = id;
  return request;
}

}  // namespace

extern "C" {

rdmareg_reason rdmareg_name_export(rdmareg_client* client, const char* name, const char* device,
                                   const rdmareg_name_keys** keys) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(keys, "keys"));
    RDMAREG_ASSIGN(const auto connection, ConnectionOf(client));
    RDMAREG_ASSIGN(auto made, Export(*connection, name, device));
    *keys = made.release();
    return {};
  });
}

void rdmareg_name_keys_free(const rdmareg_name_keys* keys) {
  delete static_cast<const Exported*>(keys);
}

rdmareg_reason rdmareg_name_keep_endpoint(rdmareg_endpoint* endpoint, const char* name) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Endpoint* const self, Unwrap(endpoint));
    RDMAREG_ASSIGN(const auto request, About(name, self->traits().id));
    return self->queue()->connection().Call(kKeepEndpoint, request.base).status();
  });
}

rdmareg_reason rdmareg_name_drop_endpoint(rdmareg_client* client, const char* name, uint64_t id) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const auto connection, ConnectionOf(client));
    RDMAREG_ASSIGN(const auto request, About(name, id));
    return connection->Call(kDropEndpoint, request.base).status();
  });
}

rdmareg_reason rdmareg_name_resume_endpoint(rdmareg_client* client, const char* name, uint64_t id,
                                            rdmareg_endpoint** endpoint) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(endpoint, "endpoint"));
    RDMAREG_ASSIGN(Client* const self, Unwrap(client));
    RDMAREG_TRY(NameField(name).status());
    RDMAREG_ASSIGN(auto object, self->extension<Transfers>().ResumeEndpoint(name, id));
    *endpoint = new rdmareg_endpoint{std::move(object)};
    return {};
  });
}

}  // extern "C"
}  // namespace rdmareg::client::names
