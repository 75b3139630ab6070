#include "client/cache/descriptor_table.h"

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

  int fd() const override { return table_->Usable(identity_); }

 private:
  const std::shared_ptr<DescriptorTable> table_;
  const OpenFile::Identity identity_;
};

std::shared_ptr<Buffer> DescriptorTable::Remember(int fd, const OpenFile& file, bool dmabuf) {
  std::shared_ptr<Buffer> buffer;
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[file.identity];
  buffer = entry.buffer.lock();
  if (buffer == nullptr) {
    buffer = std::make_shared<Remembered>(shared_from_this(), file, dmabuf);
    entry.buffer = buffer;
  }
  entry.original = fd;
  if (!entry.duplicate) Duplicate(entry);
  return buffer;
}

void DescriptorTable::Duplicate(Entry& entry) {
  entry.duplicate =
      PrivateFd::Open([&] { return fcntl(entry.original, F_DUPFD_CLOEXEC, STDERR_FILENO + 1); });
  if (entry.duplicate && !RunningShort(entry.duplicate.get())) {
    may_shed_ = true;
    return;
  }
  entry.duplicate = {};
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

int DescriptorTable::Usable(const OpenFile::Identity& identity) {
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_.at(identity);
  if (entry.duplicate) return entry.duplicate.get();
  return RefersTo(entry.original, identity) ? entry.original : -1;
}

void DescriptorTable::Erase(const OpenFile::Identity& identity) {
  decltype(entries_)::node_type doomed;
  const std::lock_guard lock(mutex_);
  // Another thread may have remembered the file anew since this buffer's last reference went.
  const auto found = entries_.find(identity);
  if (found != entries_.end() && found->second.buffer.expired()) doomed = entries_.extract(found);
}

void DescriptorTable::CloseAll() {
  std::vector<PrivateFd> doomed;
  const std::lock_guard lock(mutex_);
  for (auto& [identity, entry] : entries_) doomed.push_back(std::move(entry.duplicate));
}

}  // namespace rdmareg::client
