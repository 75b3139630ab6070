// The object behind rdmareg_client. Thread-safe. It lasts across reconnects, and until the
// program has closed it and released its last lease.
#ifndef RDMAREG_CLIENT_CLIENT_H_
#define RDMAREG_CLIENT_CLIENT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "client/cache/buffer.h"
#include "client/cache/buffer_table.h"
#include "client/cache/cache.h"
#include "client/cache/descriptor_table.h"
#include "client/cache/keys.h"
#include "client/cache/lease.h"
#include "client/cache/request.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "client/support/turnstile.h"
#include "client/wire/connection.h"
#include "client/wire/doorbell.h"

namespace rdmareg::client {

struct Event {
  uint32_t kind = 0;  // RDMAREG_EVENT_*
  uint32_t port = 0;
  uint64_t id = 0;
  std::string device;
  std::string message;
};

// State that another part of the library keeps for each client. The client calls it under no lock.
class Extension {
 public:
  virtual ~Extension() = default;
  // A release has found its lease pinned. Unpin whatever has finished by now, without waiting.
  virtual void OnBusy() {}
  // The program is closing the client, whose connection is still open. Let go of the client here.
  virtual void OnClose() {}
};

class Client : public std::enable_shared_from_this<Client> {
 public:
  struct Settings {
    static Result<Settings> Read(const rdmareg_connect_options* options);

    Connection::Settings connection;
    uint64_t keep_count = 0;
    uint64_t keep_bytes = 0;
  };

  // The result is the program's handle, until it calls Close.
  static Result<Client*> Connect(const Settings& settings);
  explicit Client(const Settings& settings);
  void Disconnect();
  void Close();
  Status Reconnect();

  // The current connection, or why there is none.
  Result<std::shared_ptr<Connection>> connection();
  Deadline NewDeadline() const { return Clock::now() + settings_.timeout; }

  // Returns NULL unless the cache can answer without the daemon.
  [[gnu::always_inline]] Lease* Find(const Query& query) {
    const Cache::Hit hit = cache_.Find(query);
    const bool mapped =
        !hit.must_check || hit.lease->grant_->buffer->StillMapped(query.start, query.length);
    return mapped && !hit.must_keep ? hit.lease : FinishHit(hit.lease, mapped);
  }

  // What rdmareg_register and rdmareg_lookup do.
  Result<Lease*> Register(const void* pointer, uint64_t length, const Request& request);
  Result<Lease*> Lookup(const void* pointer, uint64_t length, const Request& request);
  Result<Lease*> Allocate(uint64_t length, const Request& request);
  // Refuses a large allocation of host memory that the daemon would not register anyway.
  Status CheckQuota(uint64_t length);

  // Registers a range of a buffer that the caller made. If its `lookup` allows, addresses in it
  // are found without ResolvePointer until this lease is released.
  Result<Lease*> RegisterBuffer(std::shared_ptr<Buffer> buffer, uint64_t length,
                                const Request& request);

  // Wraps a lease that some other call on `connection` returned, and that covers `buffer` from its
  // start. Addresses are found as for RegisterBuffer. Without `renew`, a reconnect leaves it stale.
  Lease* Adopt(const Connection& connection, Keys keys, std::shared_ptr<Buffer> buffer,
               uint32_t flags, Renewal renew);

  // Frees `lease` if that takes no more than a count.
  [[gnu::always_inline]] static bool TryRelease(Lease& lease) {
    return lease.pins_.load(std::memory_order_acquire) == 0 && !lease.owns_buffer_ &&
           lease.client().cache_.TryDrop(lease);
  }
  // Frees `lease`, unless the result is busy, which with `defer` it never is.
  static Status Release(Lease* lease, bool defer) { return ReleaseAll({&lease, 1}, defer); }
  // The same for leases of any clients. Those that were freed become NULL.
  static Status ReleaseAll(std::span<Lease*> leases, bool defer);

  // Stops keeping released leases.
  Status Flush() { return End(cache_.Flush()); }
  rdmareg_statistics statistics();

  // Fetches the daemon's events now, for the extensions and for the program's process_events.
  Status FetchEvents();
  // Appends the events that the program has not seen, also on failure.
  Status TakeEvents(std::vector<Event>& events);
  Result<int> event_fd() { return doorbell_->fd(); }

  // This client's T, an Extension, made as T(Client&) on first use. That must not call the client.
  template <typename T>
  T& extension() {
    static constexpr char kKey = 0;
    return static_cast<T&>(FindExtension(&kKey, [](Client& client) -> std::unique_ptr<Extension> {
      return std::make_unique<T>(client);
    }));
  }

  const ForkStamp& stamp() const { return stamp_; }
  Cache& cache() { return cache_; }

 private:
  friend class Registration;

  Lease* FinishHit(Lease* lease, bool mapped);
  void Forget(const std::shared_ptr<Buffer>& buffer);
  // Tells the daemon of grants that the cache has ended.
  Status End(const Grants& grants);
  Status ReleaseOwn(std::span<Lease*> leases, bool defer);
  bool WaitsForOperations(Lease& lease, bool defer);
  Status RenewStale(Connection& connection);

  Status AskForEvents(Connection& connection, std::vector<Event>& events);
  void AnnounceEnd(Connection& connection);
  void Announce(const Event& event);

  Extension& FindExtension(const void* key, std::unique_ptr<Extension> (*make)(Client&));
  std::vector<Extension*> extensions();

  const ForkStamp stamp_;
  Cache cache_;
  const Connection::Settings settings_;
  const std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  const std::shared_ptr<DescriptorTable> descriptors_ = std::make_shared<DescriptorTable>();
  BufferTable buffers_;
  std::shared_ptr<Client> handle_;  // The program's reference.
  std::atomic<uint64_t> misses_ = 0;
  std::atomic<bool> disconnected_ = false;
  std::atomic<bool> events_owed_ = false;    // The daemon has more, and will not say so again.
  std::atomic<uint64_t> announced_end_ = 0;  // The serial of the last connection known to be over.
  Turnstile reconnecting_;
  Turnstile fetching_;

  std::mutex mutex_;  // Guards the rest.
  std::vector<Event> unseen_events_;
  std::vector<Event> late_events_;  // From a fetch that timed out; not yet acted on.
  std::vector<std::pair<const void*, std::unique_ptr<Extension>>> extensions_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CLIENT_H_
