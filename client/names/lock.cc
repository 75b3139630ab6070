#include "client/names/lock.h"

#include <unistd.h>

#include <cerrno>
#include <utility>

#include "client/names/names.h"
#include "proto/name_state.h"

namespace rdmareg::client::names {
namespace {

using proto::NameLockByte;

bool TryLock(int fd, NameLockByte byte, short type) {
  const struct flock lock = proto::LockOn(byte, type);
  return fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

Result<std::shared_ptr<const PrivateFd>> StateFileOf(const Lease& lease) {
  RDMAREG_ASSIGN(const Named* const named, NameOf(lease));
  if (auto known = named->state_file.Get()) return known;
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, Client::Of(lease).connection());
  RDMAREG_ASSIGN(PrivateFd file, OpenNameState(*connection, named->view->info()));
  return named->state_file.Set(std::move(file));
}

}  // namespace

Result<StateLocks> StateLocks::Open(const Lease& lease) {
  RDMAREG_ASSIGN(const std::shared_ptr<const PrivateFd> file, StateFileOf(lease));
  const std::string path = Format("/proc/self/fd/%d", file->get());
  PrivateFd fd =
      PrivateFd::Open([&] { return open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK); });
  if (!fd) return FailErrno(errno, "cannot open the name's state file through /proc");
  return StateLocks(std::move(fd));
}

// Closing would not be enough if a child that was made without fork handlers has a copy.
StateLocks::~StateLocks() {
  const struct flock all = {.l_type = F_UNLCK, .l_whence = SEEK_SET};
  if (fd_) fcntl(fd_.get(), F_OFD_SETLK, &all);
}

Result<State> StateLocks::Read(const std::string& name) const {
  proto::NameState state;
  const bool complete = pread(fd(), &state, sizeof state, 0) == sizeof state;
  if (complete && state.format > proto::kNameStateFormat) {
    return Fail(Reason::kVersion, "the state of %s has format %u; upgrade the library",
                name.c_str(), state.format);
  }
  if (!complete || state.revision == 0 || state.metadata_bytes > sizeof state.metadata) {
    return Fail(Reason::kProtocol, "the state of %s is damaged; replace it", name.c_str());
  }
  return State{
      state.revision, state.change, {state.metadata, state.metadata_bytes}, state.update == 0};
}

Result<StateLocks> Hold(const Lease& lease) {
  RDMAREG_ASSIGN(StateLocks locks, StateLocks::Open(lease));
  if (!TryLock(locks.fd(), NameLockByte::kHold, F_RDLCK)) {
    return FailErrno(errno, "cannot hold the name");
  }
  return locks;
}

Result<std::unique_ptr<Lock>> Lock::Acquire(const Lease& lease, Mode mode, uint32_t timeout_ms) {
  const Deadline deadline = Client::Of(lease).DeadlineIn(timeout_ms);
  RDMAREG_ASSIGN(StateLocks locks, StateLocks::Open(lease));
  if (mode != Mode::kRead && lease.buffer()->read_only) {
    return Fail(Reason::kDenied, "this lease is read-only; open the name writable to update it");
  }
  auto lock = std::make_unique<Lock>(lease, std::move(locks));
  if (Status taken = lock->Take(mode, deadline); !taken.ok()) {
    lock->locks_.reset();
    return taken;
  }
  return lock;
}

Lock::Lock(const Lease& lease, StateLocks locks)
    : client_(Client::Of(lease).shared_from_this()),
      buffer_(lease.buffer()),
      locks_(std::move(locks)) {}

Lock::~Lock() {
  if (!locks_) return;
  // We do not know which stream the holder used.
  if (const std::optional<gpu::Context>& context = buffer_->context) {
    static_cast<void>(gpu::Call(*context, "finish its work", &gpu::api::SharedCalls::Synchronize));
  }
  static_cast<void>(Report({}));
}

Status Lock::Take(Mode mode, Deadline deadline) {
  const bool writer = mode != Mode::kRead;
  // The kernel's own wait for a lock can have no deadline.
  for (const NameLockByte byte : {NameLockByte::kEntry, NameLockByte::kContents}) {
    Backoff backoff(deadline);
    for (InterruptPoll interrupt; !TryLock(locks_->fd(), byte, writer ? F_WRLCK : F_RDLCK);) {
      if (errno != EAGAIN) return FailErrno(errno, "cannot lock %s", name().name.c_str());
      if (!backoff.Sleep()) {
        return Fail(Reason::kTimeout,
                    "%s stayed locked by %s; allow longer, or look for a holder that is stuck, "
                    "which may be this thread",
                    name().name.c_str(), writer ? "a reader or another writer" : "a writer");
      }
      RDMAREG_TRY(interrupt.Check());
    }
  }
  TryLock(locks_->fd(), NameLockByte::kEntry, F_UNLCK);

  RDMAREG_ASSIGN(State state, locks_->Read(name().name));
  metadata_ = std::move(state.metadata);
  revision_ = state.revision;
  if (!state.whole && mode != Mode::kRewrite) {
    return {Reason::kStale, proto::IncompleteName(name().name)};
  }
  if (!writer) return {};
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client_->connection());
  RDMAREG_ASSIGN(update_, BeginUpdate(*connection, name(), mode == Mode::kRewrite));
  return {};
}

Status Lock::Unlock(const UpdateEnd& end, gpu::PendingWork work, uint32_t timeout_ms) {
  const Deadline deadline = client_->DeadlineIn(timeout_ms);
  const TimedLock only(unlocking_, deadline, "another thread is still unlocking this lock");
  RDMAREG_TRY(only.status());
  const bool abandoned = end.outcome == UpdateEnd::Outcome::kAbandoned;
  if (!locks_) {
    return abandoned ? Status() : Fail(Reason::kInvalid, "this lock has been unlocked already");
  }
  if (update_ == 0 && end.metadata) {
    return Fail(Reason::kInvalid, "a reader cannot change the metadata; take the write lock");
  }
  if (work.empty() && buffer_->context) work.stream = RDMAREG_DEFAULT_STREAM;
  Status outcome = work.Await(buffer_->context, deadline);
  if (outcome.ok() || abandoned) outcome.Update(Report(end));
  if (outcome.ok() || abandoned) locks_.reset();
  return outcome;
}

Status Lock::Report(const UpdateEnd& end) {
  if (update_ == 0) return {};
  RDMAREG_ASSIGN(const std::shared_ptr<Connection> connection, client_->connection());
  RDMAREG_ASSIGN(revision_, EndUpdate(*connection, name(), update_, end));
  return {};
}

}  // namespace rdmareg::client::names
