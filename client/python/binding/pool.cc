// The allocator behind a PyTorch memory pool that lies in a draft.
//
// PyTorch asks for large segments, and divides and reuses them itself, so we hand out the draft
// from front to back and never reuse a byte. It calls us under a lock of its own, for which a
// thread with the GIL may be waiting. That is why these functions are not written in Python.
#include <algorithm>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "client/python/binding/lease.h"

namespace rdmareg::python {
namespace {

constexpr size_t kAlignment = 512;  // Of every block of PyTorch's allocator.

using Hold = std::shared_ptr<rdmareg_memory_hold>;

struct Room {
  Hold hold;
  char* start = nullptr;
  size_t length = 0;
  size_t used = 0;
  size_t refused = 0;
};

// PyTorch also chooses a pool for each thread.
thread_local Room room;

// Each segment keeps the draft mapped, since PyTorch's tensors know nothing of its lease.
class Segments {
 public:
  // Never destroyed: at exit the GPU's runtime may have gone first.
  static Segments& Get() {
    static Segments* const segments = new Segments;
    return *segments;
  }

  void Add(void* segment, Hold hold) {
    const std::lock_guard lock(mutex_);
    holds_[segment] = std::move(hold);
  }
  // The caller drops the result, outside the lock.
  auto Take(void* segment) {
    const std::lock_guard lock(mutex_);
    return holds_.extract(segment);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<void*, Hold> holds_;
};

bool Enter(ReadLease& draft, Unsigned<size_t, "the offset">& offset) {
  if (room.hold) return Fail(RDMAREG_BUSY, "this thread is in another draft's pool; leave that");
  auto info = Sized<rdmareg_lease_info>();
  if (!Call(rdmareg_lease_get_info, *draft, &info)) return false;
  rdmareg_memory_hold* raw = nullptr;
  const bool held = Call(rdmareg_name_hold_memory, *draft, &raw);
  Hold hold(raw, rdmareg_memory_hold_free);
  if (!held) return false;
  const size_t length = draft->length;
  room = {std::move(hold), static_cast<char*>(info.pointer), length, std::min(*offset, length)};
  return true;
}

Ref Leave() {
  const Room left = std::exchange(room, {});
  return Tuple({left.used, left.refused});
}

}  // namespace

// These two have the signatures that torch.cuda.memory.CUDAPluggableAllocator expects.

extern "C" [[gnu::visibility("default")]] void* rdmareg_pool_allocate(size_t size, int /*gpu*/,
                                                                      void* /*stream*/) {
  if (size == 0 || size > room.length - room.used) {
    room.refused = std::max(room.refused, size);
    return nullptr;
  }
  void* const segment = room.start + room.used;
  room.used = std::min(room.used + (size + kAlignment - 1) / kAlignment * kAlignment, room.length);
  Segments::Get().Add(segment, room.hold);
  return segment;
}

extern "C" [[gnu::visibility("default")]] void rdmareg_pool_free(void* segment, size_t /*size*/,
                                                                 int /*gpu*/, void* /*stream*/) {
  Segments::Get().Take(segment);
}

bool AddPool(PyObject* module) {
  static PyMethodDef functions[] = {Bind<Enter>("pool_enter"), Bind<Leave>("pool_leave"), {}};
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
