#include "client/peer/name_offers.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/printable.h"
#include "client/names/lock.h"
#include "client/names/names.h"
#include "client/peer/server.h"
#include "proto/name_rules.h"
#include "rdmareg/peers.h"

namespace rdmareg::client::peer {
namespace {

constexpr size_t kMaxWaiting = 4096;
constexpr std::chrono::seconds kIdleLimit{60};

Status NoSuchName(const std::string& name) {
  return Fail(Reason::kNotFound,
              "the peer offers no name %.300s; check that it exists there and matches a pattern of "
              "offer_names, or wait for it",
              Printable(name).c_str());
}

Result<NameInfo> Find(Client& client, const std::string& name) {
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client.connection());
  RDMAREG_ASSIGN(std::vector<NameInfo> found, ListNames(*connection, name));
  if (found.empty() || found.front().name != name) return NoSuchName(name);
  return std::move(found.front());
}

// The name's own keys serve on its NICs, unless they would let a peer write.
Offer::Part PartFor(Lease& lease, Access name_access) {
  const uint32_t sharing = (name_access & kRemoteModify) != 0 ? RDMAREG_EXCLUSIVE : 0;
  Regions regions(lease.buffer_offset(), lease.length(),
                  {.access = kRemoteRead, .flags = sharing, .label = "offered name"});
  return {"", &lease, kRemoteRead, Memory(std::move(regions))};
}

NameState StateOf(Result<NameState> result) {
  return result.ok() ? std::move(*result) : NameState{.status = result.status()};
}

}  // namespace

// Destroy it outside the service's lock.
struct NameOffers::Offered {
  Offered(Client& client, NameInfo name) : info(std::move(name)), parts(client) {}

  // It takes no lock on the name, so a peer cannot hold up a writer.
  Result<NameState> Describe() {
    asked_at = Clock::now();
    RDMAREG_ASSIGN(const names::State now, state_file->Read(info.name));
    if (!now.whole) {
      return Fail(Reason::kBusy, "%s is being updated on the peer; allow longer",
                  info.name.c_str());
    }
    NameState state{
        .offer = key, .version = now.revision, .change = now.change, .metadata = now.metadata};
    for (const NamePart& part : info.parts) state.gpus.push_back(part.gpu);
    return state;
  }

  const NameInfo info;
  const std::string key = '\0' + std::to_string(RandomId());
  names::Leases parts;
  std::optional<names::StateLocks> state_file;
  Deadline asked_at = Clock::now();
};

void NameOffers::Describe(const DescribeName& request, Answer answer) {
  const std::string& name = request.name;
  const auto matches = [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  if (!proto::FaultOfName(name).empty() || std::ranges::none_of(patterns_, matches)) {
    return answer({.status = NoSuchName(name)});
  }
  if (!request.offer.empty()) {
    const auto found = offered_.find(name);
    if (found == offered_.end() || found->second->key != request.offer) {
      return answer({.status = Fail(Reason::kStale, "the name has been replaced or removed")});
    }
    return answer(StateOf(found->second->Describe()));
  }
  if (waiting_ == kMaxWaiting) {
    return answer({.status = Fail(Reason::kBusy, "the peer has too many pulls; try again")});
  }
  ++waiting_;
  RequestReview(name).push_back(std::move(answer));
}

void NameOffers::Tick() {
  for (const auto& [name, offered] : offered_) RequestReview(name);
}

// A request is answered only by a round that began after it came, so that a peer which has heard
// of a version by other means is never given an older one.
std::vector<NameOffers::Answer>& NameOffers::RequestReview(const std::string& name) {
  const auto [review, added] = reviews_.try_emplace(name);
  if (!added) return review->second;
  service_.Run([this, server = server_.shared_from_this(), name] {
    do {
      const std::vector<Answer> answers = std::exchange(reviews_.at(name), {});
      const NameState state = StateOf(Review(name, !answers.empty()));
      waiting_ -= answers.size();
      for (const Answer& answer : answers) answer(state);
    } while (!reviews_.at(name).empty());
    reviews_.erase(name);
  });
  return review->second;
}

Result<NameState> NameOffers::Review(const std::string& name, bool wanted) {
  const Result<NameInfo> now = service_.Unlocked([&] { return Find(service_.client(), name); });
  if (const auto found = offered_.find(name); found != offered_.end()) {
    const Offered& offered = *found->second;
    const bool gone = now.ok() ? now->version != offered.info.version
                               : now.status().reason() == Reason::kNotFound;
    const Offer* const offer = server_.Find(offered.key);
    if (gone || (!wanted && Clock::now() - offered.asked_at >= kIdleLimit)) {
      Withdraw(name);
    } else if (offer != nullptr) {
      RDMAREG_TRY(offer->ended);
    }
  }
  RDMAREG_TRY(now.status());
  if (!wanted || closed_) return NoSuchName(name);
  if (now->state == RDMAREG_NAME_INCOMPLETE) {
    return Status(Reason::kStale, "on the peer, " + proto::IncompleteName(name));
  }
  if (!offered_.contains(name)) {
    RDMAREG_ASSIGN(std::shared_ptr<Offered> opened, service_.Unlocked([&] { return Open(*now); }));
    if (closed_) {
      service_.Discard(std::move(opened));
      return NoSuchName(name);
    }
    offered_[name] = std::move(opened);
  }
  return offered_.at(name)->Describe();
}

Result<std::shared_ptr<NameOffers::Offered>> NameOffers::Open(const NameInfo& name) {
  if ((name.access & kRemoteRead) == 0) {
    return Fail(Reason::kDenied, "peers may not read %s; create it with remote read access",
                name.name.c_str());
  }
  auto offered = std::make_shared<Offered>(service_.client(), name);
  RDMAREG_TRY(
      names::OpenAll(service_.client(), name.name, {.version = name.version}, offered->parts));
  RDMAREG_ASSIGN(names::StateLocks state_file, names::StateLocks::Open(*offered->parts[0]));
  offered->state_file.emplace(std::move(state_file));
  auto offer = std::make_shared<Offer>();
  offer->shape = RDMAREG_OFFER_LIST;
  for (size_t i = 0; i < offered->parts.size(); ++i) {
    offer->parts.push_back(PartFor(*offered->parts[i], name.access));
  }
  RDMAREG_TRY(server_.AddOffer(offered->key, std::move(offer)));
  return offered;
}

void NameOffers::Withdraw(const std::string& name) {
  std::shared_ptr<Offered> offered = std::move(offered_.extract(name).mapped());
  service_.Unlocked([&] {
    static_cast<void>(server_.Withdraw(offered->key));
    offered = nullptr;
  });
}

void NameOffers::Close() {
  closed_ = true;
  for (auto& [name, offered] : std::exchange(offered_, {})) service_.Discard(std::move(offered));
}

}  // namespace rdmareg::client::peer
