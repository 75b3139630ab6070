#include "client/python/binding/lease.h"

#include <unistd.h>

#include <atomic>
#include <memory>

#include "client/python/binding/buffer.h"

namespace rdmareg::python {
namespace {

// The owners of collected leases

// Keeps a collected lease's owner until the library says that the NIC has let go. The library may
// say so on a thread that lacks the GIL, so that only puts it on a list.
struct Retained {
  Ref owner;
  Retained* next = nullptr;
};

std::atomic<Retained*> released_owners = nullptr;

void OnReleased(void* context) {
  auto* const retained = static_cast<Retained*>(context);
  retained->next = released_owners.load();
  while (!released_owners.compare_exchange_weak(retained->next, retained)) continue;
}

// The library learns of the daemon's answers only when it is called, and the program may never
// call it again. So while any owner is retained, a thread of ours does.
struct Reaper {
  static Reaper& OfThisProcess() {
    static Reaper reaper;
    if (reaper.birth.inherited()) reaper = {};
    return reaper;
  }

  static bool Run() {
    Reaper& self = OfThisProcess();
    // Without a connection, the library has said all that it will.
    bool connected = true;
    for (useconds_t delay = 2'000; self.retained > 0 && connected && !Client::exiting;) {
      Try(usleep, std::exchange(delay, std::min<useconds_t>(2 * delay, 100'000)));
      connected = false;
      for (const Handle<Client>& client : Client::All()) {
        connected |= Try(rdmareg_client_epoch, *client, nullptr) == RDMAREG_OK;
      }
      DropReleasedOwners();
    }
    self.running = false;
    return true;
  }

  // This runs in destructors. Unlike `threading`, `_thread` takes no lock that may be held there.
  void Start() {
    static PyMethodDef run = Bind<Run>("drop_released_owners");
    if (running || retained == 0 || Client::exiting) return;
    running = true;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    // If no thread can start, the next call or the next collected lease has to do.
    if (!Ref::Steal(PyObject_CallFunction(start_thread, "N()", PyCFunction_New(&run, nullptr)))) {
      running = false;
    }
    PyErr_Restore(type, value, traceback);
  }

  static inline PyObject* start_thread = nullptr;
  Birth birth;
  int64_t retained = 0;
  bool running = false;
};

// Use and release

// A signal handler can run inside a call that reads a lease, and must not wait for that call.
thread_local int reads_on_this_thread = 0;

Raised Busy() {
  return Fail(RDMAREG_BUSY, "another call is using the lease; release it after that call");
}

bool AwaitRelease(const Handle<Lease>& lease) {
  if (lease->inherited()) {
    return Fail(RDMAREG_FORKED, "this lease belongs to the parent process; connect and register");
  }
  while (lease->releaser != 0) {
    if (lease->releaser == PyThread_get_thread_ident() || reads_on_this_thread > 0) return Busy();
    if (!Pause()) return false;
  }
  return true;
}

bool ReleaseIdle(const std::vector<Lease*>& leases) {
  std::vector<rdmareg_lease*> handles;
  for (const Lease* lease : leases) {
    while (lease->readers > 0) {
      if (!Pause()) return false;
    }
    handles.push_back(lease->raw);
  }
  const rdmareg_reason reason = Try(rdmareg_release_batch, handles.data(), handles.size());
  // With several leases, a failure of the driver cannot be put down to any one.
  const bool unconfirmed = reason == RDMAREG_TIMEOUT || reason == RDMAREG_CANCELLED ||
                           (reason == RDMAREG_DEVICE && leases.size() == 1);
  for (size_t i = 0; i < leases.size(); ++i) {
    leases[i]->raw = handles[i];
    if (unconfirmed && handles[i] == nullptr) leases[i]->unconfirmed = reason;
  }
  return Check(reason);
}

// A repeated release must not report success while the key may still work.
bool Confirm(Lease& lease) {
  if (lease.unconfirmed == RDMAREG_DEVICE) {
    return Fail(
        RDMAREG_DEVICE,
        "the driver would not deregister this lease's region; ask the operator to revoke it");
  }
  if (lease.unconfirmed != RDMAREG_OK && !Call(rdmareg_flush, *lease.client)) return false;
  lease.unconfirmed = RDMAREG_OK;
  return true;
}

bool Release(Each<Handle<Lease>>& leases) {
  for (const Handle<Lease>& lease : leases) {
    if (!lease->inherited() && !Confirm(*lease.operator->())) return false;
  }
  // All are claimed at one moment, so that two threads with the same leases cannot deadlock.
  const auto contended = [](const auto& lease) { return lease->releaser || lease->inherited(); };
  for (auto lease = leases.begin();
       (lease = std::find_if(leases.begin(), leases.end(), contended)) != leases.end();) {
    if (!AwaitRelease(*lease)) return false;
  }
  std::vector<Lease*> idle;
  bool busy = false;
  for (const Handle<Lease>& lease : leases) {
    if (lease->released() || lease->releaser != 0) continue;
    if (lease->borrowers > 0 || (lease->readers > 0 && reads_on_this_thread > 0)) {
      busy = true;
    } else {
      lease->releaser = PyThread_get_thread_ident();
      idle.push_back(lease.operator->());
    }
  }
  const bool confirmed = ReleaseIdle(idle);
  for (Lease* lease : idle) lease->releaser = 0;
  // After a failure the NIC may not have let go, so the owners stay for as long as their leases.
  if (!confirmed) return false;
  for (Lease* lease : idle) lease->owner = None();
  return !busy || Busy();
}

// What a lease has

using Info = rdmareg_lease_info;

template <auto kGet>
Ref OfInfo(ReadLease& lease) {
  auto info = Sized<Info>();
  if (!Call(rdmareg_lease_get_info, *lease, &info)) return Raised();
  return Value(std::invoke(kGet, info));
}

Ref AccessOf(const Info& info) { return Access::Letters(info.access); }
bool LocalWrite(const Info& info) { return (info.access & RDMAREG_ACCESS_LOCAL_WRITE) != 0; }
bool Exact(const Info& info) { return info.exact != 0; }
const char* PathOf(const Info& info) { return PathName(info.path); }
Ref PointerOf(const Info& info) { return ValueIf(info.pointer != nullptr, info.pointer); }

Ref Regions(ReadLease& lease) {
  auto info = Sized<Info>();
  if (!Call(rdmareg_lease_get_info, *lease, &info)) return Raised();
  std::vector<std::pair<const char*, uint64_t>> regions(info.device_count);
  for (size_t index = 0; auto& [name, id] : regions) {
    if (!Call(rdmareg_lease_device, *lease, index++, &name, &id)) return Raised();
  }
  return DictOf(List(regions, [](const auto& on) { return Tuple({on.first, on.second}); }));
}

template <auto kField>
Ref OfOnlySegment(ReadLease& lease) {
  rdmareg_segment segment = {};
  if (!Call(rdmareg_lease_segment, *lease, nullptr, &segment)) return Raised();
  return Value(segment.*kField);
}

Ref Segments(ReadLease& lease, DeviceName& device) {
  std::vector<rdmareg_segment> segments;
  for (size_t count = 1; count != segments.size();) {
    segments.resize(count);
    if (!Call(rdmareg_lease_segments, *lease, *device, segments.data(), count, &count)) {
      return Raised();
    }
  }
  return List(segments, SegmentOf);
}

Ref HostMemory(ReadLease& lease) {
  auto hold = Handle<MemoryHold>::New();
  auto info = Sized<Info>();
  int writable = 0;
  if (!hold || !Call(rdmareg_hold_memory, *lease, &hold->raw, &writable) ||
      !Call(rdmareg_lease_get_info, *lease, &info)) {
    return Raised();
  }
  return ViewOf(info.pointer, info.length, writable != 0, hold);
}

// Syncing

struct Direction {
  bool Load(PyObject* object) {
    const auto is = [&](const char* name) {
      return PyUnicode_Check(object) && PyUnicode_CompareWithASCIIString(object, name) == 0;
    };
    value = is("to_peer") ? RDMAREG_SYNC_TO_PEER : RDMAREG_SYNC_FROM_PEER;
    return is("to_peer") || is("from_peer") ||
           Fail(RDMAREG_INVALID, "the direction is %R; use 'to_peer' or 'from_peer'", object);
  }

  uint32_t value = 0;
};

bool Sync(BorrowedLease& lease, Direction& direction, Offset& offset, Optional<Length>& length,
          Stream& stream, Event& event, Timeout& timeout) {
  // To C, a length of 0 means the rest of the lease.
  if (length.given && *length == 0) return true;
  const rdmareg_sync_options options = {sizeof options, *offset, *length,
                                        *stream,        *event,  *timeout};
  return Call(rdmareg_sync, *lease, direction.value, &options);
}

bool SyncRanges(BorrowedLease& lease, Direction& direction, Ref& starts, PageLengths& lengths,
                Stream& stream, Event& event, Timeout& timeout) {
  std::vector<uint64_t> offsets;
  if (!LoadNumbers(starts.get(), "the offsets", offsets) ||
      !lengths.Match(offsets.size(), "offsets")) {
    return false;
  }
  std::vector<rdmareg_range> ranges;
  for (size_t i = 0; i < offsets.size(); ++i) {
    const uint64_t length = lengths.uniform ? *lengths.all : lengths.each[i];
    if (length > 0) ranges.push_back({offsets[i], length});
  }
  const rdmareg_sync_options options = {
      .size = sizeof options, .stream = *stream, .event = *event, .timeout_ms = *timeout};
  return ranges.empty() ||
         Call(rdmareg_sync_ranges, *lease, direction.value, ranges.data(), ranges.size(), &options);
}

}  // namespace

void DropReleasedOwners() {
  if (released_owners.load(std::memory_order_relaxed) == nullptr) return;
  for (Retained* next = released_owners.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Retained> retained(next);
    next = retained->next;
    int64_t& count = Reaper::OfThisProcess().retained;
    count = std::max<int64_t>(count - 1, 0);  // A child may find its parent's on the list.
  }
}

Handle<Lease> Lease::Empty(const Handle<Client>& client, const Ref& owner) {
  auto lease = Handle<Lease>::New();
  if (lease) {
    lease->client = client;
    lease->owner = owner;
  }
  return lease;
}

void Lease::Filled() {
  auto info = Sized<Info>();
  rdmareg_lease_get_info(raw, &info);
  length = info.length;
}

bool Lease::Acquired(rdmareg_reason reason) {
  if (Check(reason) && PyErr_CheckSignals() == 0) {
    Filled();
    return true;
  }
  if (raw == nullptr) return false;
  // Waiting here frees an interrupted draft's name and quota before the program can try again.
  const WithoutGil scope;
  rdmareg_release(std::exchange(raw, nullptr));
  return false;
}

void Lease::Finalize() {
  rdmareg_lease* const handle = std::exchange(raw, nullptr);
  if (handle == nullptr || inherited()) return;
  // Even a lease with no owner counts, since the library may need a later call to send its release.
  auto* const retained = new Retained{std::exchange(owner, None())};
  ++Reaper::OfThisProcess().retained;
  {
    const WithoutGil scope;
    rdmareg_release_async(handle, OnReleased, retained);
  }
  DropReleasedOwners();
  Reaper::OfThisProcess().Start();
}

template <int Lease::*kCount>
bool LeaseUse<kCount>::Load(PyObject* object) {
  Handle<Lease> lease;
  if (!lease.Load(object) || !AwaitRelease(lease)) return false;
  if (lease->released()) return Fail(RDMAREG_STALE, "this lease has been released");
  lease_ = std::move(lease);
  ++(operator->()->*kCount);
  if constexpr (kCount == &Lease::readers) ++reads_on_this_thread;
  return true;
}

template <int Lease::*kCount>
LeaseUse<kCount>::~LeaseUse() {
  if (!lease_) return;
  --(operator->()->*kCount);
  if constexpr (kCount == &Lease::readers) --reads_on_this_thread;
}

template class LeaseUse<&Lease::readers>;
template class LeaseUse<&Lease::borrowers>;

const char* PathName(uint32_t path) {
  return NameOf(path, {{RDMAREG_PATH_DMABUF, "dmabuf"},
                       {RDMAREG_PATH_MEMFD, "memfd"},
                       {RDMAREG_PATH_STAGED, "staged"},
                       {RDMAREG_PATH_IN_PLACE, "in_place"}});
}

Ref SegmentOf(const rdmareg_segment& segment) {
  return Make("Segment", Tuple({segment.address, segment.length, segment.lkey, segment.rkey}));
}

bool AddLeases(PyObject* module) {
  using Type = Handle<Lease>;
  static PyGetSetDef attributes[] = {Type::Attribute<&Lease::owner>("owner"),
                                     Type::Attribute<&Lease::length>("length"),
                                     Type::Attribute<&Lease::released>("released"),
                                     Type::Attribute<&Lease::inherited>("inherited"),
                                     {}};
  static PyMethodDef functions[] = {
      Bind<Release>("release"),
      Bind<Forward<rdmareg_lease_check, ReadLease>>("lease_check"),
      Bind<Forward<rdmareg_lease_invalidate, ReadLease>>("lease_invalidate"),
      Bind<OfInfo<&Info::id>>("lease_id"),
      Bind<OfInfo<&Info::epoch>>("lease_epoch"),
      Bind<OfInfo<AccessOf>>("lease_access"),
      Bind<OfInfo<LocalWrite>>("lease_local_write"),
      Bind<OfInfo<Exact>>("lease_exact"),
      Bind<OfInfo<PathOf>>("lease_path"),
      Bind<OfInfo<&Info::why>>("lease_why"),
      Bind<OfInfo<PointerOf>>("lease_pointer"),
      Bind<Regions>("lease_regions"),
      Bind<OfOnlySegment<&rdmareg_segment::address>>("lease_address"),
      Bind<OfOnlySegment<&rdmareg_segment::lkey>>("lease_lkey"),
      Bind<OfOnlySegment<&rdmareg_segment::rkey>>("lease_rkey"),
      Bind<Segments>("lease_segments"),
      Bind<HostMemory>("lease_memory"),
      Bind<Sync>("sync"),
      Bind<SyncRanges>("sync_ranges"),
      {}};
  const Ref thread = Ref::Steal(PyImport_ImportModule("_thread"));
  if (thread) Reaper::start_thread = PyObject_GetAttrString(thread.get(), "start_new_thread");
  return Reaper::start_thread != nullptr && Type::Define(attributes) &&
         Handle<MemoryHold>::Define() && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
