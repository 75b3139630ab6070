#include "client/transfer/transfers.h"

#include <utility>

#include "client/wire/endpoints.h"

namespace rdmareg::client {
namespace {

constexpr proto::FaultInfo kClosed = {Reason::kUnavailable, "this client has been closed"};

Status Closed() { return {kClosed.reason, kClosed.message}; }

}  // namespace

template <typename T>
Result<std::shared_ptr<T>> Transfers::Track(Result<std::shared_ptr<T>> made,
                                            List<T> Transfers::*list) {
  if (!made.ok()) return made;
  const MutexLock lock(mutex_);
  if (closed_) return Closed();
  std::erase_if(this->*list, [](const auto& known) { return known.expired(); });
  (this->*list).push_back(*made);
  return made;
}

template <typename T>
std::vector<std::shared_ptr<T>> Transfers::Alive(List<T> Transfers::*list) {
  std::vector<std::shared_ptr<T>> alive;
  const MutexLock lock(mutex_);
  for (const std::weak_ptr<T>& known : this->*list) {
    if (std::shared_ptr<T> object = known.lock()) alive.push_back(std::move(object));
  }
  return alive;
}

Result<std::shared_ptr<Queue>> Transfers::CreateQueue(uint32_t entries) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client_.connection());
  return Track(Queue::Create(connection, entries), &Transfers::queues_);
}

Result<std::shared_ptr<Endpoint>> Transfers::CreateEndpoint(rdmareg_endpoint_options options,
                                                            const Lease* near,
                                                            std::shared_ptr<Queue> queue) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client_.connection());
  if (options.device == nullptr && near != nullptr) {
    RDMAREG_TRY(near->Check());
    options.device = near->keys()->placements.front().device;
  }
  if (queue == nullptr) {
    RDMAREG_ASSIGN(queue, CreateQueue(0));
  } else if (&queue->connection() != connection.get()) {
    return Fail(Reason::kMismatch,
                "the queue is another client's, or from before a reconnect; make a new one");
  }
  RDMAREG_ASSIGN(const wire::NewEndpoint created,
                 wire::CreateEndpoint(queue->connection(), queue->id(), options));
  RDMAREG_ASSIGN(auto endpoint,
                 Track(Endpoint::Open(client_.shared_from_this(), *this, queue, created),
                       &Transfers::endpoints_));
  // Only the daemon can tell which device an IP address or an interface stands for.
  if (near != nullptr) RDMAREG_TRY(PlacementOn(*near->keys(), endpoint->traits().device).status());
  return endpoint;
}

Result<std::shared_ptr<Endpoint>> Transfers::ResumeEndpoint(const char* name, uint64_t id) {
  RDMAREG_ASSIGN(const std::shared_ptr<Queue> queue, CreateQueue(0));
  RDMAREG_ASSIGN(const wire::NewEndpoint resumed,
                 wire::ResumeEndpoint(queue->connection(), queue->id(), name, id));
  return Track(Endpoint::Open(client_.shared_from_this(), *this, queue, resumed),
               &Transfers::endpoints_);
}

void Transfers::Collect() {
  for (const std::shared_ptr<Queue>& queue : Alive(&Transfers::queues_)) queue->CollectAll();
}

Status Transfers::Close() {
  {
    const MutexLock lock(mutex_);
    closed_ = true;
  }
  const Endpoint::Closing closing{Closed(), kClosed};
  Status outcome;
  for (const std::shared_ptr<Endpoint>& endpoint : Alive(&Transfers::endpoints_)) {
    const Status status = GaveUp(outcome) ? outcome : endpoint->ShutDown(closing);
    if (status.ok()) continue;
    endpoint->Abandon(closing);
    outcome = status;
  }
  for (const std::shared_ptr<Queue>& queue : Alive(&Transfers::queues_)) queue->Close(closing.why);
  return outcome;
}

}  // namespace rdmareg::client
