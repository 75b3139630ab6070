// New versions of names, locks and holds.
#include "client/python/binding/names.h"

namespace rdmareg::python {
namespace {

struct Lock : Owned<rdmareg_lock, rdmareg_lock_free> {
  static constexpr char kName[] = "rdmareg._native.Lock";
  bool inherited() const { return birth.inherited(); }

  Birth birth;
};

struct Hold : Owned<rdmareg_hold, rdmareg_hold_free> {
  static constexpr char kName[] = "rdmareg._native.Hold";
};

Ref Wait(Handle<Client>& client, Name& name, Unsigned<uint64_t, "the version">& seen,
         Timeout& timeout) {
  Owned<const rdmareg_name_listing, rdmareg_name_listing_free> found;
  const bool changed = Call([&] {
    return timeout.Spend([&](uint32_t milliseconds) {
      return rdmareg_name_wait(*client, *name, *seen, milliseconds, &found.raw);
    });
  });
  return changed ? NameInfoOf(found.raw->names[0]) : Raised();
}

bool Unlock(Handle<Lock>& lock, Unsigned<uint32_t, "the outcome">& outcome,
            Optional<Bytes<"the metadata">>& metadata, Stream& stream, Event& event,
            Timeout& timeout) {
  const rdmareg_unlock_options options = {sizeof options,        *stream,  *event,  *metadata,
                                          metadata.value.size(), *outcome, *timeout};
  return Call(rdmareg_unlock, *lock, &options);
}

Ref Acquire(BorrowedLease& lease, Unsigned<uint32_t, "the mode">& mode, Timeout& timeout) {
  auto lock = Handle<Lock>::New();
  if (!lock) return Raised();
  const rdmareg_reason reason = Try([&] {
    return timeout.Spend([&](uint32_t milliseconds) {
      return rdmareg_name_lock(*lease, *mode, milliseconds, &lock->raw);
    });
  });
  if (Check(reason) && PyErr_CheckSignals() == 0) return lock;
  // Ctrl-C came as the lock was granted. Nothing has been written, so the name stays whole.
  const rdmareg_unlock_options options = {.size = sizeof options,
                                          .outcome = RDMAREG_UNLOCK_UNCHANGED};
  const WithoutGil scope;
  if (*lock != nullptr) rdmareg_unlock(*lock, &options);
  return Raised();
}

// The version and the metadata.
Ref LockInfo(Handle<Lock>& lock) {
  auto info = Sized<rdmareg_lock_info>();
  if (!Call(rdmareg_lock_get_info, *lock, &info)) return Raised();
  return Tuple({info.version, BytesOf(info.metadata, info.metadata_length)});
}

Ref TakeHold(BorrowedLease& lease) {
  auto hold = Handle<Hold>::New();
  if (!hold || !Call(rdmareg_name_hold, *lease, &hold->raw)) return Raised();
  return hold;
}

}  // namespace

bool AddUpdates(PyObject* module) {
  static PyGetSetDef attributes[] = {Handle<Lock>::Attribute<&Lock::inherited>("inherited"), {}};
  static PyMethodDef functions[] = {
      Bind<Wait>("name_wait"),
      Bind<Forward<rdmareg_name_watch, Handle<Client>, Name>>("name_watch"),
      Bind<Forward<rdmareg_name_unwatch, Handle<Client>, Name>>("name_unwatch"),
      Bind<Acquire>("name_lock"),
      Bind<LockInfo>("lock_info"),
      Bind<Unlock>("unlock"),
      Bind<TakeHold>("name_hold"),
      {}};
  return Handle<Lock>::Define(attributes) && Handle<Hold>::Define() &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
