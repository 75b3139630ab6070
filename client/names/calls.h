// The methods of names.proto.
#ifndef RDMAREG_CLIENT_NAMES_CALLS_H_
#define RDMAREG_CLIENT_NAMES_CALLS_H_

#include <string>

#include "client/abi/guard.h"
#include "client/client.h"
#include "client/wire/message.h"
#include "proto/name_rules.h"
#include "proto/names.pb-c.h"

namespace rdmareg::client::names {

inline constexpr Method<Rdmareg__V1__NameDone> kCheck{"/rdmareg.v1.Names/CheckName",
                                                      &rdmareg__v1__name_done__descriptor};
inline constexpr Method<Rdmareg__V1__NameGrant> kCreate{"/rdmareg.v1.Names/CreateName",
                                                        &rdmareg__v1__name_grant__descriptor};
inline constexpr Method<Rdmareg__V1__NameGrant> kAddPart{"/rdmareg.v1.Names/AddNamePart",
                                                         &rdmareg__v1__name_grant__descriptor};
inline constexpr Method<Rdmareg__V1__NameDone> kCommit{"/rdmareg.v1.Names/CommitName",
                                                       &rdmareg__v1__name_done__descriptor};
inline constexpr Method<Rdmareg__V1__NameGrant> kOpen{"/rdmareg.v1.Names/OpenName",
                                                      &rdmareg__v1__name_grant__descriptor};
inline constexpr Method<Rdmareg__V1__ListNamesResponse> kList{
    "/rdmareg.v1.Names/ListNames", &rdmareg__v1__list_names_response__descriptor};
inline constexpr Method<Rdmareg__V1__NameDone> kRemove{"/rdmareg.v1.Names/RemoveName",
                                                       &rdmareg__v1__name_done__descriptor};
inline constexpr Method<Rdmareg__V1__ExportNameResponse> kExport{
    "/rdmareg.v1.Names/ExportName", &rdmareg__v1__export_name_response__descriptor};
inline constexpr Method<Rdmareg__V1__NameDone> kKeepEndpoint{"/rdmareg.v1.Names/KeepEndpoint",
                                                             &rdmareg__v1__name_done__descriptor};
inline constexpr Method<Rdmareg__V1__NameDone> kDropEndpoint{"/rdmareg.v1.Names/DropEndpoint",
                                                             &rdmareg__v1__name_done__descriptor};

inline Result<std::shared_ptr<Connection>> ConnectionOf(rdmareg_client* handle) {
  RDMAREG_ASSIGN(Client* const client, Unwrap(handle));
  return client->connection();
}

// The program's name, checked, for a request.
inline Result<char*> NameField(const char* name) {
  RDMAREG_TRY(NotNull(name, "name"));
  std::string fault = proto::FaultOfName(name);
  if (!fault.empty()) return Status(Reason::kInvalid, std::move(fault));
  return Text(name);
}

inline Status Incomplete() { return Fail(Reason::kProtocol, "the daemon's reply is incomplete"); }

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_CALLS_H_
