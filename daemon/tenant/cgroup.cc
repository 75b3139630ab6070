#include "daemon/tenant/cgroup.h"

#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include <span>

#include "daemon/tenant/policy.h"

namespace rdmareg {
namespace {

// A host that still has cgroup v1 mounts the unified hierarchy beside it.
std::string MountPoint() {
  return access("/sys/fs/cgroup/cgroup.procs", F_OK) == 0 ? "/sys/fs/cgroup"
                                                          : "/sys/fs/cgroup/unified";
}

}  // namespace

std::optional<Cgroup> Cgroup::At(const std::string& path) {
  struct stat about {};
  if (stat((MountPoint() + path).c_str(), &about) != 0 || !S_ISDIR(about.st_mode)) return {};
  return Cgroup{path, about.st_ino};
}

std::vector<Cgroup> Cgroup::Matching(const std::string& pattern) {
  const std::string mount = MountPoint();
  std::vector<Cgroup> all;
  // A name that systemd has escaped has a backslash, which a pattern would swallow.
  if (std::optional<Cgroup> literal = At(pattern)) all.push_back(*literal);
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only the expansion of ~ is.
  glob((mount + pattern).c_str(), GLOB_ONLYDIR | GLOB_PERIOD | GLOB_NOSORT, nullptr, &found);
  for (const char* const path : std::span(found.gl_pathv, found.gl_pathc)) {
    if (std::optional<Cgroup> each = At(path + mount.size())) all.push_back(*each);
  }
  globfree(&found);
  return all;
}

std::optional<Cgroup> Cgroup::Containing(const std::string& path, const std::string& pattern) {
  for (std::string above = path; above.size() > 1; above.resize(above.rfind('/'))) {
    if (MatchesPattern(pattern, above)) return At(above);
  }
  return {};
}

bool Cgroup::Exists() const { return At(path).value_or(Cgroup()).id == id; }

bool Cgroup::MadeByRoot() const {
  // Its own owner does not matter: root may hand a job's cgroup to the job's user.
  for (std::string parent = path; !parent.empty();) {
    parent.resize(parent.rfind('/'));
    struct stat about {};
    if (stat((MountPoint() + parent).c_str(), &about) != 0 || about.st_uid != 0 ||
        (about.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
      return false;
    }
  }
  return true;
}

}  // namespace rdmareg
