#include "client/names/pull.h"

#include <algorithm>
#include <utility>

#include "base/printable.h"
#include "client/gpu/topology.h"
#include "client/names/leases.h"
#include "client/names/lock.h"
#include "client/names/model_index.h"
#include "client/names/names.h"
#include "client/session/registrar.h"
#include "client/transfer/operation.h"
#include "proto/name_rules.h"

namespace rdmareg::client::names {
namespace {

constexpr uint64_t kMaxIndexBytes = 256 << 20;
constexpr size_t kMaxReadsInChunk = 512;

std::string_view BytesOf(const Lease& lease) {
  return {static_cast<const char*>(lease.pointer()), lease.length()};
}

std::vector<uint64_t> LengthsOf(const auto& parts) {
  std::vector<uint64_t> lengths;
  lengths.reserve(parts.size());
  for (const auto& part : parts) lengths.push_back(part.length);
  return lengths;
}

Status NotAModel(const char* which) {
  return Fail(Reason::kMismatch, "the %s is a plain buffer, which has no tensors; pull all of it",
              which);
}

class Puller {
 public:
  Puller(Client& client, Source& source, const PullOptions& options)
      : client_(client),
        source_(source),
        options_(options),
        name_(options.name.empty() ? source.name : options.name),
        parts_(client),
        scratch_(client) {}

  Result<Lease*> Run() {
    RDMAREG_TRY(CheckDescription());
    RDMAREG_TRY(source_.Check());
    RDMAREG_ASSIGN(const std::string_view head, ReadLastPart(kIndexFamily.size()));
    is_model_ = head == kIndexFamily;
    if (!is_model_ && !options_.tensors.empty()) return NotAModel("source");
    return options_.in_place ? Update() : Create();
  }

  // What a failure has left behind.
  std::string Aftermath() const {
    return touched_ ? "the pull has left " + name_ + " incomplete"
                    : "the pull has committed nothing";
  }

 private:
  Status CheckDescription() const {
    std::string fault = proto::FaultOfName(name_);
    if (fault.empty()) fault = proto::FaultOfMetadata(source_.metadata.size());
    if (!fault.empty()) return {Reason::kInvalid, fault};
    const auto empty = [](const Source::Part& part) { return part.length == 0; };
    if (source_.parts.empty() || source_.parts.size() > proto::kMaxNameParts ||
        std::ranges::any_of(source_.parts, empty) || source_.version == 0) {
      return Fail(Reason::kInvalid, "the source's parts or version are not those of a name");
    }
    return {};
  }

  // Its first bytes, at most `limit`. They last as long as this object.
  Result<std::string_view> ReadLastPart(uint64_t limit) {
    const auto last = static_cast<uint32_t>(source_.parts.size() - 1);
    const uint64_t length = std::min(limit, source_.parts[last].length);
    RegisterOptions keys;
    if (source_.device != nullptr) keys.devices = {source_.device};
    RDMAREG_ASSIGN(Lease* const lease, scratch_.Add(Allocate(client_, length, keys)));
    const Source::Read read = {lease, 0, last, 0, length};
    RDMAREG_TRY(source_.Fetch({&read, 1}));
    return BytesOf(*lease);
  }

  Result<ModelIndex> ReadIndex() {
    if (source_.parts.back().length > kMaxIndexBytes) {
      return Fail(Reason::kRange, "the source's index is over 256 MiB; pull a whole new copy");
    }
    RDMAREG_ASSIGN(const std::string_view text, ReadLastPart(kMaxIndexBytes));
    RDMAREG_TRY(source_.Check());
    return ModelIndex{text, LengthsOf(source_.parts)};
  }

  std::vector<Piece> AllParts() const {
    std::vector<Piece> pieces;
    pieces.reserve(source_.parts.size());
    for (uint32_t i = 0; i < source_.parts.size(); ++i) {
      pieces.push_back({i, 0, i, 0, source_.parts[i].length});
    }
    return pieces;
  }

  // By default the source's first GPU becomes our GPU 0, its second our GPU 1, and so on.
  Result<std::string> PlaceFor(uint32_t source_part, std::vector<std::string>& their_gpus) const {
    if (is_model_ && source_part == source_.parts.size() - 1) return std::string();
    if (options_.place) return *options_.place;
    const std::string& theirs = source_.parts[source_part].gpu;
    if (theirs.empty()) return theirs;
    const auto number = std::ranges::find(their_gpus, theirs) - their_gpus.begin();
    if (number == std::ssize(their_gpus)) their_gpus.push_back(theirs);
    RDMAREG_ASSIGN(const gpu::Gpu ours, gpu::GpuAt(static_cast<int>(number)));
    return gpu::Uuid(ours);
  }

  Status MakeDraft(std::span<const Selection::Part> parts) {
    NameOptions creation = options_.creation;
    creation.revision = source_.version;
    creation.metadata = options_.metadata.value_or(source_.metadata);
    if (creation.keys.devices.empty() && source_.device != nullptr) {
      creation.keys.devices = {source_.device};
    }
    std::vector<std::string> their_gpus;
    for (const auto& [source_part, length] : parts) {
      RDMAREG_ASSIGN(const std::string place, PlaceFor(source_part, their_gpus));
      const char* const gpu = place.empty() ? nullptr : place.c_str();
      RDMAREG_TRY(parts_
                      .Add(parts_.empty() ? names::Create(client_, name_, length, gpu, creation)
                                          : AddPart(*parts_[0], length, gpu))
                      .status());
    }
    return {};
  }

  Result<Lease*> Create() {
    Selection plan;
    if (options_.tensors.empty()) {
      plan.pieces = AllParts();
      for (const Piece& piece : plan.pieces) plan.parts.push_back({piece.part, piece.length});
    } else {
      RDMAREG_ASSIGN(const ModelIndex index, ReadIndex());
      RDMAREG_ASSIGN(plan, Select(index, options_.tensors));
      plan.parts.push_back({static_cast<uint32_t>(source_.parts.size() - 1), plan.index.size()});
    }
    RDMAREG_TRY(MakeDraft(plan.parts));
    std::ranges::copy(plan.index, static_cast<char*>(parts_[parts_.size() - 1]->pointer()));
    RDMAREG_TRY(Copy(plan.pieces));
    RDMAREG_TRY(Commit(*parts_[0], {}, gpu::DeadlineIn(options_.timeout_ms)));
    return parts_.Take(0);
  }

  Result<Overwrite> PlanUpdate() {
    const NameInfo& copy = Named::Of(*parts_[0]->buffer())->view->info();
    const std::string_view last =
        copy.parts.back().gpu.empty() ? BytesOf(*parts_[parts_.size() - 1]) : "";
    if (last.starts_with(kIndexFamily) != is_model_)
      return NotAModel(is_model_ ? "copy" : "source");
    if (is_model_) {
      RDMAREG_ASSIGN(const ModelIndex index, ReadIndex());
      return Match(index, {last, LengthsOf(copy.parts)}, options_.tensors);
    }
    if (LengthsOf(copy.parts) == LengthsOf(source_.parts)) return Overwrite{AllParts()};
    return Fail(
        Reason::kMismatch,
        "the source's parts differ in size from the copy's; pull a new copy and replace it");
  }

  Result<Lease*> Update() {
    RDMAREG_TRY(OpenAll(client_, name_, {.version = options_.instance, .writable = true}, parts_));
    if (source_.device != nullptr) {
      RDMAREG_TRY(PlacementOn(*parts_[0]->keys(), source_.device).status());
    }
    RDMAREG_ASSIGN(const Overwrite plan, PlanUpdate());
    const Lock::Mode mode = plan.whole ? Lock::Mode::kRewrite : Lock::Mode::kWrite;
    RDMAREG_ASSIGN(const auto lock, Lock::Acquire(*parts_[0], mode, options_.timeout_ms));
    if (const Status copied = Copy(plan.pieces); !copied.ok()) {
      // Otherwise the lock's destructor abandons it.
      if (!touched_) static_cast<void>(lock->Unlock({UpdateEnd::Outcome::kUnchanged}, {}, 0));
      return copied;
    }
    // A copy that keeps some older tensors is not the source's version.
    UpdateEnd end{.outcome = UpdateEnd::Outcome::kFinished, .metadata = options_.metadata};
    if (plan.whole) {
      end.revision = source_.version;
      end.metadata = options_.metadata.value_or(source_.metadata);
    }
    RDMAREG_TRY(lock->Unlock(end, {}, options_.timeout_ms));

    // A lease shows the name as it was when the lease was granted.
    const uint64_t instance = Named::Of(*parts_[0]->buffer())->view->info().version;
    Result<Lease*> fresh = Open(client_, name_, nullptr, {.version = instance, .writable = true});
    return fresh.ok() ? *fresh : parts_.Take(0);
  }

  Status Copy(std::vector<Piece> pieces) {
    const uint64_t chunk = options_.chunk_bytes != 0 ? options_.chunk_bytes : source_.chunk_bytes;
    std::erase_if(pieces, [](const Piece& piece) { return piece.length == 0; });
    uint64_t total = 0;
    for (const Piece& piece : pieces) total += piece.length;
    auto next = pieces.begin();
    for (uint64_t done = 0; done < total;) {
      std::vector<Source::Read> reads;
      for (uint64_t room = chunk;
           room > 0 && next != pieces.end() && reads.size() < kMaxReadsInChunk;) {
        const uint64_t length = std::min(room, next->length);
        reads.push_back(
            {parts_[next->part], next->offset, next->source_part, next->source_offset, length});
        room -= length;
        done += length;
        next->offset += length;
        next->source_offset += length;
        if ((next->length -= length) == 0) ++next;
      }
      // A read with a key that has ended would make both sides' endpoints fail.
      RDMAREG_TRY(source_.Check());
      touched_ = options_.in_place;
      RDMAREG_TRY(source_.Fetch(reads));
      if (options_.progress && !options_.progress(done, total)) {
        return Fail(Reason::kCancelled, "the progress function cancelled it");
      }
    }
    return source_.Check();
  }

  Client& client_;
  Source& source_;
  const PullOptions& options_;
  const std::string name_;
  Leases parts_;  // Of the copy.
  Leases scratch_;
  bool is_model_ = false;
  bool touched_ = false;  // Bytes may have landed in a committed name.
};

}  // namespace

Status Source::Lost(const char* why) const {
  return Fail(Reason::kStale, "the source has lost this version of %s: %s; pull its present one",
              Printable(name).c_str(), why);
}

Result<Lease*> Pull(Client& client, Source& source, const PullOptions& options) {
  Puller puller(client, source, options);
  Result<Lease*> first = puller.Run();
  if (first.ok()) return first;
  return Status(first.status().reason(), puller.Aftermath() + ": " + first.status().message());
}

}  // namespace rdmareg::client::names
