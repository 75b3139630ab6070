// A client's life: connecting, reconnecting and closing.
#include "client/client.h"

#include <cinttypes>

#include "client/abi/guard.h"
#include "client/cache/claim.h"
#include "client/wire/dial.h"

namespace rdmareg::client {
namespace {

constexpr uint32_t kDefaultTimeoutMs = 30'000;
constexpr uint64_t kDefaultKeepCount = 4096;
constexpr uint64_t kDefaultKeepBytes = uint64_t{16} << 30;

Status ClosedByProgram() { return Fail(Reason::kUnavailable, "this client has been closed"); }

}  // namespace

Result<Client::Settings> Client::Settings::Read(const rdmareg_connect_options* options) {
  RDMAREG_ASSIGN(const rdmareg_connect_options given, ReadSized(options));
  if ((given.flags & ~uint32_t{RDMAREG_CONNECT_DIRECT}) != 0) {
    return Fail(Reason::kInvalid, "flags %#x has bits that this library does not know",
                given.flags);
  }
  const auto or_else = [](auto value, auto fallback) { return value != 0 ? value : fallback; };
  return Settings{
      .connection = {.directory = ChooseDirectory(given.directory),
                     .timeout =
                         std::chrono::milliseconds(or_else(given.timeout_ms, kDefaultTimeoutMs)),
                     .features =
                         (given.flags & RDMAREG_CONNECT_DIRECT) != 0 ? proto::kFeatureDirect : 0},
      .keep_count = or_else(given.keep_count, kDefaultKeepCount),
      .keep_bytes = or_else(given.keep_bytes, kDefaultKeepBytes)};
}

Client::Client(const Settings& settings)
    : cache_(*this, settings.keep_count, settings.keep_bytes), settings_(settings.connection) {}

Result<Client*> Client::Connect(const Settings& settings) {
  WatchForks();
  const auto client = std::make_shared<Client>(settings);
  RDMAREG_ASSIGN(auto connection, Connection::Open(client->settings_, client->doorbell_));
  client->cache_.Attach(std::move(connection));
  client->handle_ = client;
  return client.get();
}

Result<std::shared_ptr<Connection>> Client::connection() {
  std::shared_ptr<Connection> connection = cache_.connection();
  if (connection == nullptr) return ClosedByProgram();
  RDMAREG_TRY(connection->Check());
  return connection;
}

void Client::Disconnect() {
  if (disconnected_.exchange(true)) return;
  for (Extension* const extension : extensions()) extension->OnClose();
  if (const std::shared_ptr<Connection> connection = cache_.connection()) {
    // Closing would do as much, but could return while the NIC still reaches the memory.
    static_cast<void>(Surrender(*connection, cache_.LiveIds(), true));
    connection->Close(ClosedByProgram());
  }
  cache_.Attach(nullptr);
  descriptors_->CloseAll();
}

void Client::Close() {
  const std::shared_ptr<Client> self = std::move(handle_);
  Disconnect();
}

Status Client::Reconnect() {
  const Turnstile::Turn turn(reconnecting_, NewDeadline());
  if (!turn) return Fail(Reason::kTimeout, "another thread is still reconnecting this client");
  std::shared_ptr<Connection> connection = cache_.connection();
  if (connection == nullptr) return ClosedByProgram();
  connection->Poll();
  if (!connection->alive()) {
    AnnounceEnd(*connection);
    RDMAREG_ASSIGN(connection, Connection::Open(settings_, doorbell_));
    cache_.Attach(connection);
    if (disconnected_) {
      cache_.Attach(nullptr);
      return ClosedByProgram();
    }
    Announce({.kind = RDMAREG_EVENT_RECONNECTED,
              .id = connection->epoch(),
              .message = "connected to the daemon again; peers need the new keys"});
  }
  return RenewStale(*connection);
}

Status Client::RenewStale(Connection& connection) {
  const Grants stale = cache_.Stale();
  size_t failures = 0;
  Status first_failure;
  std::vector<uint64_t> unwanted;
  const auto settle = [&](Grant& grant, Result<Keys> keys) {
    if (keys.ok() && keys->length != grant.length) {
      unwanted.push_back(keys->id);
      keys = Fail(Reason::kMismatch, "its buffer has changed size");
    }
    if (!keys.ok()) {
      ++failures;
      first_failure.Update(keys.status());
      return;
    }
    const std::shared_ptr<const Keys> stamped = Stamp(std::move(*keys), connection);
    if (!cache_.Renew(grant, stamped) && stamped->id != 0) unwanted.push_back(stamped->id);
  };

  std::vector<Claim> claims;
  std::vector<Grant*> claimants;
  for (const std::shared_ptr<Grant>& grant : stale) {
    Buffer& buffer = *grant->buffer;
    if (grant->adopted) {
      if (!grant->renew) continue;
      // A daemon that has stopped answering would cost a timeout for each.
      settle(*grant,
             first_failure.reason() == Reason::kTimeout ? first_failure : grant->renew(connection));
    } else if (buffer.path == Path::kInPlace) {
      settle(*grant, buffer.RegisterInPlace(*this, grant->offset, grant->length, grant->request));
    } else if (Claim claim = Claim::On(buffer, grant->offset, grant->length, grant->request);
               claim.fd >= 0) {
      claims.push_back(std::move(claim));
      claimants.push_back(grant.get());
    } else {
      settle(*grant, Fail(Reason::kExhausted,
                          "its descriptor is closed, and there were too few free to keep a "
                          "duplicate; register it anew, and raise the limit (ulimit -n)"));
    }
  }
  Submit(connection, claims);
  for (size_t i = 0; i < claims.size(); ++i) settle(*claimants[i], std::move(claims[i].keys));

  static_cast<void>(Surrender(connection, unwanted, true));
  if (failures == 0) return {};
  return Fail(first_failure.reason(), "%zu of %zu registrations are still stale; the first: %s",
              failures, stale.size(), first_failure.message().c_str());
}

rdmareg_statistics Client::statistics() {
  rdmareg_statistics statistics = cache_.statistics();
  statistics.misses = misses_;
  return statistics;
}

Extension& Client::FindExtension(const void* key, std::unique_ptr<Extension> (*make)(Client&)) {
  const std::lock_guard lock(mutex_);
  for (const auto& entry : extensions_) {
    if (entry.first == key) return *entry.second;
  }
  return *extensions_.emplace_back(key, make(*this)).second;
}

std::vector<Extension*> Client::extensions() {
  std::vector<Extension*> list;
  const std::lock_guard lock(mutex_);
  list.reserve(extensions_.size());
  for (const auto& entry : extensions_) list.push_back(entry.second.get());
  return list;
}

}  // namespace rdmareg::client
