#include "client/memory/descriptor_table.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <vector>

namespace rdmareg::client {
namespace {

bool RefersTo(int fd, const OpenFile::Identity& identity) {
  const Result<OpenFile> file = OpenFile::Of(fd);
  return file.ok() && file->identity == identity;
}

// The kernel hands out the lowest free number, so a high one shows that few are left.
bool RunningShort(int number) {
  constexpr rlim_t kAmple = 4096;
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(number) >= limit.rlim_cur - std::min(limit.rlim_cur / 2, kAmple);
}

}  // namespace

Result<OpenFile> OpenFile::Of(int fd) {
  struct stat file {};
  const int flags = fcntl(fd, F_GETFL);
  if (flags < 0 || fstat(fd, &file) != 0) {
    return Fail(Reason::kDescriptor, "descriptor %d: %s; pass an open dma-buf or sealed memfd", fd,
                ErrnoText(errno).c_str());
  }
  return OpenFile{.identity = {file.st_dev, file.st_ino, flags & O_ACCMODE},
                  .size = static_cast<uint64_t>(file.st_size),
                  .allocated = static_cast<uint64_t>(file.st_blocks) * S_BLKSIZE};
}

class DescriptorTable::Remembered : public Buffer {
 public:
  Remembered(std::shared_ptr<DescriptorTable> table, const OpenFile& file, bool dmabuf)
      : table_(std::move(table)), identity_(file.identity) {
    size = file.size;
    path = dmabuf ? Path::kDmabuf : Path::kMemfd;
    why = dmabuf ? "given a dma-buf" : "given a memfd";
  }
  ~Remembered() override { table_->Erase(identity_); }

  // Another thread can close any descriptor of the table's at any time.
  int fd() const override { return -1; }
  Result<PrivateFd> Duplicate() const override { return table_->Reopen(identity_); }

 private:
  const std::shared_ptr<DescriptorTable> table_;
  const OpenFile::Identity identity_;
};

std::shared_ptr<Buffer> DescriptorTable::Remember(int fd, const OpenFile& file, bool dmabuf) {
  std::shared_ptr<Buffer> buffer;
  const MutexLock lock(mutex_);
  Entry& entry = entries_[file.identity];
  buffer = entry.buffer.lock();
  if (buffer == nullptr) {
    buffer = std::make_shared<Remembered>(shared_from_this(), file, dmabuf);
    entry.buffer = buffer;
  }
  entry.original = fd;
  if (!entry.duplicate) KeepDuplicate(entry);
  return buffer;
}

void DescriptorTable::KeepDuplicate(Entry& entry) {
  Result<PrivateFd> duplicate = PrivateFd::Duplicate(entry.original);
  if (duplicate.ok() && !RunningShort(duplicate->get())) {
    entry.duplicate = std::move(*duplicate);
    may_shed_ = true;
    return;
  }
  if (std::exchange(may_shed_, false)) Shed();
}

void DescriptorTable::Shed() {
  // With the original open, these are not the last references, so closing them does not block.
  for (auto& [identity, entry] : entries_) {
    if (!entry.duplicate || entry.indispensable) continue;
    entry.indispensable = !RefersTo(entry.original, identity);
    if (!entry.indispensable) entry.duplicate = {};
  }
}

Result<PrivateFd> DescriptorTable::Reopen(const OpenFile::Identity& identity) {
  Result<PrivateFd> copy = [&] {
    const MutexLock lock(mutex_);
    const Entry& entry = entries_.at(identity);
    if (entry.duplicate) return PrivateFd::Duplicate(entry.duplicate.get());
    return PrivateFd::Duplicate(RefersTo(entry.original, identity) ? entry.original : -1);
  }();
  // The program may have closed the original and reused its number meanwhile.
  if (copy.ok() ? RefersTo(copy->get(), identity) : copy.status().reason() == Reason::kExhausted) {
    return copy;
  }
  return Fail(Reason::kExhausted,
              "its descriptor is closed, and there were too few free to keep a duplicate; register "
              "it anew, and raise the limit (ulimit -n)");
}

void DescriptorTable::Erase(const OpenFile::Identity& identity) {
  decltype(entries_)::node_type doomed;
  const MutexLock lock(mutex_);
  // Another thread may have remembered the file anew since this buffer's last reference went.
  const auto found = entries_.find(identity);
  if (found != entries_.end() && found->second.buffer.expired()) doomed = entries_.extract(found);
}

void DescriptorTable::CloseAll() {
  std::vector<PrivateFd> doomed;
  const MutexLock lock(mutex_);
  for (auto& [identity, entry] : entries_) doomed.push_back(std::move(entry.duplicate));
}

}  // namespace rdmareg::client
