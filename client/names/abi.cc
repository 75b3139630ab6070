// The C ABI: making, opening and listing names.
#include <deque>
#include <string>
#include <vector>

#include "base/printable.h"
#include "client/abi/memory_hold.h"
#include "client/names/calls.h"
#include "client/names/leases.h"

namespace rdmareg::client::names {
namespace {

static_assert(RDMAREG_MAX_NAME == proto::kMaxNameBytes);
static_assert(RDMAREG_MAX_NAME_METADATA == proto::kMaxNameMetadataBytes);

struct Listing : rdmareg_name_listing {
  std::vector<Reply<Rdmareg__V1__ListNamesResponse>> replies;
  std::deque<View> views;
  std::vector<const rdmareg_name_info*> pointers;
};

// Runs `obtain` on the object behind `handle`, and hands out the lease that it returns.
template <typename Handle, typename Obtain>
rdmareg_reason GiveLease(Handle* handle, rdmareg_lease** lease, Obtain obtain) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(lease, "lease"));
    *lease = nullptr;
    RDMAREG_ASSIGN(auto* const object, Unwrap(handle));
    RDMAREG_ASSIGN(Lease* const obtained, obtain(*object));
    *lease = Wrap(obtained);
    return {};
  });
}

Result<std::unique_ptr<Listing>> List(Connection& connection, const std::string& prefix) {
  auto listing = std::make_unique<Listing>();
  Rdmareg__V1__ListNamesRequest request = RDMAREG__V1__LIST_NAMES_REQUEST__INIT;
  request.prefix = Text(prefix);
  for (bool more = true; more;) {
    RDMAREG_ASSIGN(auto reply, connection.Call(kList, request.base));
    for (size_t i = 0; i < reply->n_names; ++i) {
      listing->pointers.push_back(&listing->views.emplace_back(*reply->names[i]));
      request.after = reply->names[i]->name;
    }
    more = reply->more && reply->n_names > 0;
    listing->replies.push_back(std::move(reply));
  }
  listing->names = listing->pointers.data();
  listing->count = listing->pointers.size();
  return listing;
}

}  // namespace

extern "C" {

rdmareg_reason rdmareg_name_create(rdmareg_client* client, const char* name, size_t length,
                                   const rdmareg_name_options* options, rdmareg_lease** lease) {
  return GiveLease(client, lease, [&](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const rdmareg_name_options ours, ReadSized(options));
    return Create(self, name, length, ours);
  });
}

rdmareg_reason rdmareg_name_add_part(const rdmareg_lease* draft, size_t length, const char* gpu,
                                     rdmareg_lease** lease) {
  return GiveLease(draft, lease, [&](const Lease& self) { return AddPart(self, length, gpu); });
}

rdmareg_reason rdmareg_name_commit(const rdmareg_lease* draft,
                                   const rdmareg_commit_options* options) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const Lease* const self, Unwrap(draft));
    RDMAREG_ASSIGN(const rdmareg_commit_options ours, ReadSized(options));
    return Commit(*self, ours);
  });
}

rdmareg_reason rdmareg_name_share(rdmareg_client* client, const char* name, const void* pointer,
                                  size_t length, const rdmareg_name_options* options,
                                  rdmareg_lease** lease) {
  return GiveLease(client, lease, [&](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const rdmareg_name_options ours, ReadSized(options));
    return Share(self, name, pointer, length, ours);
  });
}

rdmareg_reason rdmareg_name_open(rdmareg_client* client, const char* name,
                                 const rdmareg_open_options* options, rdmareg_lease** lease) {
  return GiveLease(client, lease, [&](Client& self) -> Result<Lease*> {
    RDMAREG_ASSIGN(const rdmareg_open_options ours, ReadSized(options));
    return Open(self, name, ours);
  });
}

rdmareg_reason rdmareg_name_remove(rdmareg_client* client, const char* name) {
  return Guard([&]() -> Status {
    RDMAREG_ASSIGN(const auto connection, ConnectionOf(client));
    Rdmareg__V1__NameRequest request = RDMAREG__V1__NAME_REQUEST__INIT;
    RDMAREG_ASSIGN(request.name, NameField(name));
    return connection->Call(kRemove, request.base).status();
  });
}

rdmareg_reason rdmareg_name_hold_memory(const rdmareg_lease* lease, rdmareg_memory_hold** hold) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(hold, "hold"));
    RDMAREG_ASSIGN(const Lease* const self, Unwrap(lease));
    RDMAREG_TRY(NameOf(*self).status());
    *hold = new rdmareg_memory_hold{.buffer = self->buffer()};
    return {};
  });
}

rdmareg_reason rdmareg_name_of(const rdmareg_lease* lease, const rdmareg_name_info** info,
                               uint32_t* part) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(info, "info"));
    RDMAREG_ASSIGN(const Lease* const self, Unwrap(lease));
    RDMAREG_ASSIGN(const Named* const named, NameOf(*self));
    *info = &named->info();
    if (part != nullptr) *part = named->part();
    return {};
  });
}

rdmareg_reason rdmareg_name_list(rdmareg_client* client, const char* prefix,
                                 const rdmareg_name_listing** listing) {
  return Guard([&]() -> Status {
    RDMAREG_TRY(NotNull(listing, "listing"));
    RDMAREG_ASSIGN(const auto connection, ConnectionOf(client));
    RDMAREG_ASSIGN(auto made, List(*connection, Printable(Text(prefix))));
    *listing = made.release();
    return {};
  });
}

void rdmareg_name_listing_free(const rdmareg_name_listing* listing) {
  delete static_cast<const Listing*>(listing);
}

}  // extern "C"
}  // namespace rdmareg::client::names
