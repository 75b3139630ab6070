// Completion queues and the records of operations.
//
// The library gives each completion once, to whichever call takes it, and knows an operation only
// by a number that we choose. That call writes it into the operation's Record before any Python
// code runs, and everybody else who waits for the operation finds it there.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_QUEUE_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_QUEUE_H_

#include "client/python/binding/client.h"
// Python's header must come before any other.
#include <mutex>
#include <optional>

namespace rdmareg::python {

// An eventfd that is readable while something is true.
class Signal {
 public:
  ~Signal();
  bool Open();
  void Set(bool readable);
  int fd() const { return fd_; }

 private:
  Birth birth_;
  int fd_ = -1;
  bool readable_ = false;
};

// Tells an event loop which of the operations that it awaits have ended, on whatever thread.
struct Alarm {
  static constexpr char kName[] = "rdmareg._native.Alarm";
  int fd() const { return signal.fd(); }

  Signal signal;
  Ref ended;  // A list of their numbers.
};

struct Record {
  static constexpr char kName[] = "rdmareg._native.Record";
  void Traverse(const Visitor& visit) const;
  bool ended() const { return result.has_value(); }
  // The rdmareg.Completion of one that has ended. Making it may run Python code.
  Ref Completion();
  Ref Failure();

  uint64_t number = 0;  // Its tag in the library.
  Ref key;              // The same, for dicts.
  uint64_t tag = 0;     // The program's.
  uint32_t opcode = 0;
  bool signalled = true;
  int awaiting = 0;  // The threads in rdmareg_await for it.

  // These last until it ends.
  Ref local;  // The tuple of its slices or lists of pages, which keeps their leases alive.
  std::vector<Handle<Alarm>> alarms;
  // The unsignalled operations that were posted before it, and so end no later.
  std::vector<Handle<Record>> earlier;
  // For the receive of a notice: where that arrives, and the list that gets its slice back.
  const char* notice_memory = nullptr;
  Ref free_slices;

  std::optional<rdmareg_completion> result;
  // Unless None, its `check` says whether the memory that the bytes were meant for has moved.
  Ref arrival = None();
  Ref notice;
  Ref completion;
};

struct Queue {
  static constexpr char kName[] = "rdmareg._native.Queue";
  ~Queue();
  void Traverse(const Visitor& visit) const;

  // A queue that has no handle yet.
  static Handle<Queue> Empty(const Handle<Client>& client);

  // Gives a new operation its number, and keeps its record until it ends or is forgotten.
  bool Add(const Handle<Record>& record);
  void Forget(const Handle<Record>& record);

  // Returns the completion of one operation, and keeps it from `Poll`.
  Ref Await(rdmareg_endpoint* endpoint, uint64_t endpoint_id, const Handle<Record>& record,
            const Timeout& timeout);
  // Moves one batch from the library to `ready`. Returns its size, or -1 having raised.
  int Collect();
  // Takes completions for the program.
  Ref Poll();
  void UpdateSignal();

  rdmareg_queue* raw = nullptr;
  Handle<Client> client;
  Birth birth;
  // Dicts of Records by number: those that have not ended, and those that wait for `Poll`.
  Ref pending;
  Ref ready;
  // Once there is an event loop: whether any is ready, and an epoll of that and the library's fd.
  Signal has_ready;
  int epoll = -1;

 private:
  void TakeWithoutGil(auto take);
  void End(const Handle<Record>& record, const rdmareg_completion& completion,
           std::vector<Ref>& finished);
  void Offer(const Handle<Record>& record);
  bool AwaitTaker(const Handle<Record>& record);
  void ForgetEarlier(rdmareg_endpoint* endpoint, const Handle<Record>& record);

  // Held, without the GIL, from taking completions until they are in `taken_`. So whoever has had
  // it since the library last denied knowing an operation can tell whether that one failed.
  std::mutex taking_;
  std::mutex taken_mutex_;  // Held only to touch `taken_`, with or without the GIL.
  std::vector<rdmareg_completion> taken_;
};

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_QUEUE_H_
