#include <utility>

#include "daemon/api/services.h"
#include "daemon/names/messages.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

NameTable& TableOf(const Client& client) { return *client.state().names; }

template <typename Request>
absl::StatusOr<NameTable::Hold> Find(Client& client, const Request& request) {
  RETURN_IF_ERROR(CheckName(request.name()));
  if (request.version() == 0) return Error(Reason::kInvalid, "give the version of the name");
  return TableOf(client).Find(request.name(), request.version(), client.id());
}

void EndWaits(Client& client) { TableOf(client).EndWaits(client.id()); }

// Runs again each time that the wait ends: the next update may have begun by then.
void AwaitBy(NameClock::time_point deadline, const v1::AwaitNameRequest& request,
             std::unique_ptr<Call> call) {
  const std::shared_ptr<Client> client = call->client().shared_from_this();
  NameTable& table = TableOf(*client);
  v1::AwaitNameResponse response;
  if (const auto version = table.Peek(request.name()); version.ok()) {
    const NameInfo info = table.Describe(**version);
    if (info.condition == NameCondition::kWhole && info.contents.revision != request.revision()) {
      Fill(info, *response.mutable_name());
    }
  }
  const std::stop_token cancellation = call->cancellation();
  const auto abandoned = [&] { return client->ended() || cancellation.stop_requested(); };
  if (response.has_name() || abandoned() || NameClock::now() >= deadline) {
    return call->Answer(absl::OkStatus(), response);
  }
  Log(Severity::kDebug, "client %d waits for a version of %s", client->id(), request.name());
  table.Await(request.name(), request.revision(), client->id(), deadline,
              [deadline, request, call = std::move(call)]() mutable {
                AwaitBy(deadline, request, std::move(call));
              });
  if (abandoned()) EndWaits(*client);
}

void Await(std::unique_ptr<Call> call) {
  v1::AwaitNameRequest request;
  absl::Status read = call->Parse(request);
  if (read.ok()) read = CheckName(request.name());
  if (!read.ok()) return call->Answer(read, v1::AwaitNameResponse());
  AwaitBy(NameClock::now() + std::chrono::milliseconds(request.wait_ms()), request,
          std::move(call));
}

// The client may have been torn down while its call ran.
void ForgetIfEnded(Client& client) {
  if (client.ended()) TableOf(client).Forget(client.id());
}

absl::Status Watch(Client& client, const v1::WatchNameRequest& request, v1::NameDone& /*done*/) {
  RETURN_IF_ERROR(CheckName(request.name()));
  NameWatchers& watchers = TableOf(client).watchers();
  if (request.stop()) {
    watchers.Remove(client.id(), request.name());
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(
      watchers.Add(client.id(), request.name(),
                   [weak = client.weak_from_this(), name = request.name()](uint64_t revision) {
                     if (const std::shared_ptr<Client> watcher = weak.lock()) {
                       watcher->events().Post(
                           {.kind = Event::Kind::kNameChanged, .id = revision, .message = name});
                     }
                   }));
  ForgetIfEnded(client);
  return absl::OkStatus();
}

absl::Status OpenState(Client& client, const v1::OpenNameStateRequest& request,
                       v1::OpenNameStateResponse& response) {
  ASSIGN_OR_RETURN(const NameTable::Hold hold, Find(client, request));
  ASSIGN_OR_RETURN(const StateFile* const file, TableOf(client).MakeStateFile(hold));
  const int fds[] = {file->fd()};
  ASSIGN_OR_RETURN(const uint64_t id, client.SendDescriptors(fds));
  response.set_descriptor_id(id);
  return absl::OkStatus();
}

absl::Status Begin(Client& client, const v1::BeginUpdateRequest& request,
                   v1::BeginUpdateResponse& response) {
  ASSIGN_OR_RETURN(const NameTable::Hold hold, Find(client, request));
  ASSIGN_OR_RETURN(const uint64_t update,
                   TableOf(client).BeginUpdate(hold, client.id(), request.rewrite()));
  ForgetIfEnded(client);
  response.set_update(update);
  return absl::OkStatus();
}

absl::Status End(Client& client, const v1::EndUpdateRequest& request,
                 v1::EndUpdateResponse& response) {
  if (!v1::EndUpdateRequest::Outcome_IsValid(request.outcome())) {
    return Error(Reason::kVersion, "the update's outcome is unknown; upgrade the daemon");
  }
  RETURN_IF_ERROR(CheckMetadata(request.metadata()));
  RETURN_IF_ERROR(CheckRevision(request.revision()));
  ASSIGN_OR_RETURN(const NameTable::Hold hold, Find(client, request));
  UpdateEnd end{.update = request.update(),
                .outcome = static_cast<UpdateOutcome>(request.outcome()),
                .revision = request.revision()};
  if (request.replace_metadata()) end.metadata = request.metadata();
  ASSIGN_OR_RETURN(const uint64_t revision, TableOf(client).EndUpdate(hold, end));
  response.set_revision(revision);
  return absl::OkStatus();
}

}  // namespace

void AddNameUpdates(Router& router) {
  router.Add("Names.AwaitName", {Router::Kind::kWait, Await, EndWaits});
  router.Add("Names.WatchName", Watch);
  router.Add("Names.OpenNameState", OpenState);
  router.Add("Names.BeginUpdate", Begin);
  router.Add("Names.EndUpdate", End, Router::Kind::kRelease);
}

}  // namespace rdmareg
