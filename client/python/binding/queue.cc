#include "client/python/binding/queue.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>

namespace rdmareg::python {
namespace {

constexpr size_t kBatch = 64;
// How soon a wait sees completions that an interrupted call on another thread has left behind.
constexpr uint64_t kLookAgainMs = 100;

Raised NoDescriptor() {
  return Fail(RDMAREG_EXHAUSTED, "cannot make a descriptor for the queue: %s", strerror(errno));
}

void Erase(const Ref& dict, const Ref& key) {
  if (PyDict_GetItem(dict.get(), key.get()) != nullptr) PyDict_DelItem(dict.get(), key.get());
}

// Sets an exception aside, such as a signal handler's, while completions are recorded.
class SavedException {
 public:
  SavedException() { PyErr_Fetch(&type_, &value_, &traceback_); }
  ~SavedException() {
    if (type_ != nullptr) PyErr_Restore(type_, value_, traceback_);
  }

 private:
  PyObject *type_, *value_, *traceback_;
};

// A frozen dataclass's `__init__` would cost more than all the rest of taking a completion.
Ref NewCompletion(const Value (&values)[8]) {
  constexpr auto intern = PyUnicode_InternFromString;
  static PyObject* const fields[] = {intern("tag"),      intern("endpoint"), intern("operation"),
                                     intern("length"),   intern("error"),    intern("immediate"),
                                     intern("by_write"), intern("notice")};
  const Ref type = PublicClass("Completion");
  if (!type) return Raised();
  Ref completion = Ref::Steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.get()), 0));
  for (size_t i = 0; completion && i < std::size(fields); ++i) {
    if (PyObject_GenericSetAttr(completion.get(), fields[i], values[i].get()) != 0) return Raised();
  }
  return completion;
}

Ref Create(Handle<Client>& client, Unsigned<uint32_t, "entries", RDMAREG_INVALID>& entries) {
  Handle<Queue> queue = Queue::Empty(client);
  if (!queue || !Call(rdmareg_queue_create, *client, *entries, &queue->raw)) return Raised();
  return queue;
}

Ref Poll(Handle<Queue>& queue) { return queue->Poll(); }

// Collects until the library has no more, which also makes its descriptor quiet.
bool CollectAll(Handle<Queue>& queue) {
  int count = queue->Collect();
  const bool any = count > 0;
  while (count > 0) count = queue->Collect();
  queue->UpdateSignal();
  // The end of the connection is reported again by the next call, after these have been seen.
  if (any && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
  return !PyErr_Occurred();
}

Ref Wait(Handle<Queue>& queue, Timeout& timeout, Ref& before_taking) {
  using Clock = std::chrono::steady_clock;
  const uint64_t allowed = *timeout != 0 ? timeout.milliseconds() : queue->client->timeout_ms;
  for (const Clock::time_point start = Clock::now();;) {
    if (!Ref::Steal(PyObject_CallObject(before_taking.get(), nullptr))) return Raised();
    Ref completions = queue->Poll();
    if (!completions || PyList_Size(completions.get()) > 0) return completions;
    const uint64_t spent = (Clock::now() - start) / std::chrono::milliseconds(1);
    if (spent >= allowed) {
      return Fail(RDMAREG_TIMEOUT, "no operation completed in time; they are still under way");
    }
    const int slice = std::min(allowed - spent, kLookAgainMs);
    // Neither wait takes anything, and the next poll reports whatever made one fail.
    if (pollfd readable = {queue->epoll, POLLIN}; readable.fd >= 0) {
      Try(poll, &readable, 1, slice);
    } else {
      rdmareg_completion none;
      size_t count = 0;
      Try(rdmareg_queue_wait, *queue, &none, 0, &count, slice);
    }
    if (PyErr_Occurred()) return Raised();
  }
}

// The library's descriptor, that of `ready`, and one that is readable when either is.
Ref Descriptors(Handle<Queue>& queue) {
  int library = -1;
  if (!Call(rdmareg_queue_fd, *queue, &library)) return Raised();
  if (queue->epoll < 0) {
    if (!queue->has_ready.Open()) return Raised();
    queue->UpdateSignal();
    const int epoll = epoll_create1(EPOLL_CLOEXEC);
    if (epoll < 0) return NoDescriptor();
    for (const int fd : {library, queue->has_ready.fd()}) {
      if (epoll_event event = {EPOLLIN}; epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        close(epoll);
        return NoDescriptor();
      }
    }
    queue->epoll = epoll;
  }
  return Tuple({library, queue->has_ready.fd(), queue->epoll});
}

Ref MakeAlarm() {
  auto alarm = Handle<Alarm>::New();
  if (!alarm || !alarm->signal.Open()) return Raised();
  alarm->ended = Ref::Steal(PyList_New(0));
  return alarm->ended ? Ref(alarm) : Raised();
}

void Ring(const Handle<Alarm>& alarm, const Handle<Record>& record) {
  PyList_Append(alarm->ended.get(), record->key.get());
  alarm->signal.Set(true);
}

bool Notify(Handle<Alarm>& alarm, Handle<Record>& record) {
  const auto same = [&](const Ref& other) { return other.get() == alarm.get(); };
  // An alarm that only this record has belongs to a wait that was given up.
  std::erase_if(record->alarms,
                [&](const Ref& old) { return same(old) || Py_REFCNT(old.get()) == 1; });
  if (record->ended()) {
    Ring(alarm, record);
  } else {
    record->alarms.push_back(alarm);
  }
  return !PyErr_Occurred();
}

// Drops the first `count` numbers, whose waiters have been woken.
bool Acknowledge(Handle<Alarm>& alarm, Length& count) {
  if (PyList_SetSlice(alarm->ended.get(), 0, *count, nullptr) != 0) return false;
  alarm->signal.Set(PyList_Size(alarm->ended.get()) > 0);
  return true;
}

}  // namespace

Signal::~Signal() {
  // A child may have closed what it inherited, and used the number again.
  if (fd_ >= 0 && !birth_.inherited()) close(fd_);
}

bool Signal::Open() {
  if (fd_ < 0) fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  return fd_ >= 0 || NoDescriptor();
}

void Signal::Set(bool readable) {
  if (fd_ < 0 || birth_.inherited() || std::exchange(readable_, readable) == readable) return;
  eventfd_t ignored = 0;
  readable ? eventfd_write(fd_, 1) : eventfd_read(fd_, &ignored);
}

void Record::Traverse(const Visitor& visit) const {
  visit(local);
  visit(free_slices);
  visit(arrival);
  for (const Ref& record : earlier) visit(record);
}

Ref Record::Failure() {
  if (arrival.get() != Py_None &&
      (result->reason == RDMAREG_OK || result->reason == RDMAREG_STALE)) {
    Ref moved = Ref::Steal(PyObject_CallMethod(Ref(arrival).get(), "check", nullptr));
    if (moved.get() != Py_None) return moved;
  }
  return ErrorOf(result->reason, result->message);
}

Ref Record::Completion() {
  if (completion) return completion;
  const char* const name = NameOf(result->opcode, {{RDMAREG_OP_WRITE, "write"},
                                                   {RDMAREG_OP_WRITE_IMMEDIATE, "write_immediate"},
                                                   {RDMAREG_OP_READ, "read"},
                                                   {RDMAREG_OP_SEND, "send"},
                                                   {RDMAREG_OP_SEND_IMMEDIATE, "send_immediate"},
                                                   {RDMAREG_OP_RECEIVE, "receive"},
                                                   {RDMAREG_OP_COMPARE_SWAP, "compare_swap"},
                                                   {RDMAREG_OP_FETCH_ADD, "fetch_add"}});
  const Value fields[] = {
      tag,
      result->endpoint,
      name,
      result->bytes,
      Failure(),
      ValueIf((result->flags & RDMAREG_COMPLETION_IMMEDIATE) != 0, result->immediate),
      (result->flags & RDMAREG_COMPLETION_BY_WRITE) != 0,
      notice ? notice : None()};
  Ref made = NewCompletion(fields);
  if (!made) return made;
  // Another thread may have made one meanwhile, and all must see the same outcome.
  if (!completion) completion = made;
  arrival = None();
  return completion;
}

Queue::~Queue() {
  if (epoll >= 0 && !birth.inherited()) close(epoll);
  const WithoutGil scope;
  rdmareg_queue_close(raw);
}

void Queue::Traverse(const Visitor& visit) const {
  visit(pending);
  visit(ready);
}

Handle<Queue> Queue::Empty(const Handle<Client>& client) {
  auto queue = Handle<Queue>::New();
  if (!queue) return queue;
  queue->client = client;
  queue->pending = Ref::Steal(PyDict_New());
  queue->ready = Ref::Steal(PyDict_New());
  return queue->pending && queue->ready ? queue : Raised();
}

bool Queue::Add(const Handle<Record>& record) {
  static uint64_t last_number = 0;
  record->number = ++last_number;
  record->key = Value(record->number);
  return record->key && PyDict_SetItem(pending.get(), record->key.get(), record.get()) == 0;
}

void Queue::Forget(const Handle<Record>& record) { Erase(pending, record->key); }

void Queue::Offer(const Handle<Record>& record) {
  PyDict_SetItem(ready.get(), record->key.get(), record.get());
}

void Queue::UpdateSignal() { has_ready.Set(PyDict_Size(ready.get()) > 0); }

// Dropping a lease runs Python code and lets other threads in, so `finished` gets what to drop.
void Queue::End(const Handle<Record>& record, const rdmareg_completion& completion,
                std::vector<Ref>& finished) {
  record->result = completion;
  Forget(record);
  if (record->notice_memory != nullptr) {
    // A write with immediate reports its own length, and leaves these bytes alone.
    if (completion.reason == RDMAREG_OK && (completion.flags & RDMAREG_COMPLETION_BY_WRITE) == 0) {
      record->notice = BytesOf(record->notice_memory, completion.bytes);
    }
    PyList_Append(record->free_slices.get(), PyTuple_GetItem(record->local.get(), 0));
    finished.push_back(std::move(record->free_slices));
  }
  finished.push_back(std::move(record->local));
  for (const Handle<Alarm>& alarm : std::exchange(record->alarms, {})) Ring(alarm, record);
}

// `take` passes completions from the library to its argument. They are then recorded and offered,
// together with any that another thread has taken and has not yet had the GIL to record.
void Queue::TakeWithoutGil(auto take) {
  {
    const WithoutGil scope;
    const std::lock_guard taking(taking_);
    take([this](std::span<const rdmareg_completion> completions) {
      const std::lock_guard lock(taken_mutex_);
      taken_.insert(taken_.end(), completions.begin(), completions.end());
    });
  }
  std::vector<rdmareg_completion> taken;
  {
    const std::lock_guard lock(taken_mutex_);
    taken.swap(taken_);
  }
  std::vector<Ref> finished;
  for (const rdmareg_completion& completion : taken) {
    const Value key = completion.tag;
    const auto record =
        Handle<Record>::Of(key ? PyDict_GetItem(pending.get(), key.get()) : nullptr);
    if (!record) continue;
    End(record, completion, finished);
    Offer(record);
    // Completions come in order, so any failure among these has been recorded.
    for (Handle<Record>& earlier : std::exchange(record->earlier, {})) {
      Forget(earlier);
      finished.push_back(std::move(earlier->local));
    }
  }
}

int Queue::Collect() {
  std::array<rdmareg_completion, kBatch> batch;
  size_t count = 0;
  // The child of a fork may have inherited the mutexes locked. The library refuses it anyway.
  if (birth.inherited() && !Call(rdmareg_queue_poll, raw, batch.data(), kBatch, &count)) return -1;
  rdmareg_reason reason = RDMAREG_OK;
  std::string failure;
  TakeWithoutGil([&](auto keep) {
    reason = rdmareg_queue_poll(raw, batch.data(), kBatch, &count);
    if (reason != RDMAREG_OK) failure = rdmareg_last_error();
    keep({batch.data(), count});
  });
  if (reason != RDMAREG_OK) Fail(reason, "%s", failure.c_str());
  return PyErr_Occurred() ? -1 : static_cast<int>(count);
}

Ref Queue::Poll() {
  while ((PyDict_Size(ready.get()) == 0 || birth.inherited()) && Collect() > 0) continue;
  // Other threads can run while the completions are made, so these are set aside meanwhile.
  const Ref records = PyErr_Occurred() ? Raised() : Ref::Steal(PyDict_Values(ready.get()));
  std::vector<Handle<Record>> claimed;
  if (records) {
    for (Py_ssize_t i = 0; i < PyList_Size(records.get()); ++i) {
      claimed.push_back(Handle<Record>::Of(PyList_GetItem(records.get(), i)));
    }
    PyDict_Clear(ready.get());
  }
  Ref completions =
      records ? List(claimed, [](const auto& one) { return one->Completion(); }) : Ref();
  if (!completions || PyErr_CheckSignals() != 0) {
    const SavedException saved;
    for (const Handle<Record>& record : claimed) Offer(record);
    completions = {};
  }
  UpdateSignal();
  return completions;
}

Ref Queue::Await(rdmareg_endpoint* endpoint, uint64_t endpoint_id, const Handle<Record>& record,
                 const Timeout& timeout) {
  bool ours = false;  // Whether this call has kept the completion from `Poll`.
  if (!record->ended()) {
    rdmareg_completion completion = {};
    ++record->awaiting;
    const rdmareg_reason reason = Try([&] {
      return timeout.Spend([&](uint32_t milliseconds) {
        return rdmareg_await(endpoint, record->number, &completion, milliseconds);
      });
    });
    --record->awaiting;
    if (reason == RDMAREG_OK) {
      const SavedException saved;
      std::vector<Ref> finished;
      End(record, completion, finished);
      ForgetEarlier(endpoint, record);
      ours = true;
    } else if (reason != RDMAREG_NOT_FOUND || PyErr_Occurred()) {
      Check(reason);
    } else if (AwaitTaker(record) && !record->ended()) {
      std::vector<Ref> finished;
      if (!record->signalled) {
        End(record, {.endpoint = endpoint_id, .opcode = record->opcode}, finished);
      } else {
        Fail(RDMAREG_INTERNAL, "the library has lost the completion of an operation");
      }
    }
  }
  Ref completion = PyErr_Occurred() ? Raised() : record->Completion();
  if (completion && PyErr_CheckSignals() == 0) {
    Erase(ready, record->key);
  } else {
    const SavedException saved;
    if (ours) Offer(record);
    completion = {};
  }
  UpdateSignal();
  return completion;
}

// The operation has ended. If it had a completion, then another call has just taken that.
bool Queue::AwaitTaker(const Handle<Record>& record) {
  do {
    TakeWithoutGil([](auto) {});
  } while (!record->ended() && record->awaiting > 0 && Pause());
  return !PyErr_Occurred();
}

// `Await` has taken a completion out of order, so the failures before it may still be queued.
void Queue::ForgetEarlier(rdmareg_endpoint* endpoint, const Handle<Record>& record) {
  const std::vector<Handle<Record>> all = std::exchange(record->earlier, {});
  if (all.empty()) return;
  size_t ended = 0;
  TakeWithoutGil([&](auto keep) {
    for (rdmareg_completion failure; ended < all.size(); ++ended) {
      const rdmareg_reason reason = rdmareg_await(endpoint, all[ended]->number, &failure, 1);
      if (reason == RDMAREG_TIMEOUT) break;
      if (reason == RDMAREG_OK) keep({&failure, 1});
    }
  });
  for (const Handle<Record>& earlier : std::span(all).first(ended)) {
    Forget(earlier);
    earlier->local = {};
  }
}

bool AddQueues(PyObject* module) {
  static PyGetSetDef of_alarm[] = {Handle<Alarm>::Attribute<&Alarm::fd>("fd"),
                                   Handle<Alarm>::Attribute<&Alarm::ended>("ended"),
                                   {}};
  static PyGetSetDef of_record[] = {Handle<Record>::Attribute<&Record::key>("number"),
                                    Handle<Record>::Attribute<&Record::signalled>("signalled"),
                                    Handle<Record>::Attribute<&Record::ended>("ended"),
                                    Handle<Record>::Attribute<&Record::arrival>("arrival"),
                                    {}};
  static PyMethodDef functions[] = {Bind<Create>("queue_create"),
                                    Bind<Poll>("queue_poll"),
                                    Bind<Wait>("queue_wait"),
                                    Bind<CollectAll>("queue_collect"),
                                    Bind<Descriptors>("queue_fds"),
                                    Bind<MakeAlarm>("alarm"),
                                    Bind<Notify>("alarm_notify"),
                                    Bind<Acknowledge>("alarm_acknowledge"),
                                    {}};
  return Handle<Queue>::Define() && Handle<Record>::Define(of_record) &&
         Handle<Alarm>::Define(of_alarm) && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
