#include "deploy/kubernetes/plugin/state_file.h"

#include <fcntl.h>
#include <google/protobuf/util/json_util.h>
#include <google/protobuf/util/message_differencer.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "absl/algorithm/container.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"
#include "deploy/kubernetes/plugin/allocation_table.h"

namespace rdmareg::plugin {
namespace {

namespace util = google::protobuf::util;

constexpr uint32_t kVersion = 1;

bool IsConsistent(const State& state) {
  const auto has_class = [&](const auto& user) {
    return FindClass(state, user.resource()) != nullptr;
  };
  return absl::c_all_of(state.allocations(), has_class) &&
         absl::c_all_of(state.tenants(), has_class);
}

}  // namespace

absl::StatusOr<StateFile> StateFile::Open(const std::string& directory) {
  mkdir(directory.c_str(), 0700);
  UniqueFd lock(open((directory + "/lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (lock && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) {
    return StateFile(directory + "/state.json", std::move(lock));
  }
  const int error = errno;
  if (error == EWOULDBLOCK) {
    return Error(Reason::kBusy, "another plugin is running in %s; a node can have only one",
                 directory);
  }
  return Error(Reason::kUnavailable, "%s; give --state-dir a directory that this user can write",
               SystemError(Reason::kUnavailable, error, "cannot use " + directory).message());
}

absl::StatusOr<State> StateFile::Load() const {
  State state;
  if (access(path_.c_str(), F_OK) != 0 && errno == ENOENT) {
    state.set_version(kVersion);
    return state;
  }
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path_));
  util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  const bool parsed = util::JsonStringToMessage(text, &state, options).ok();
  if (parsed && state.version() > kVersion) {
    return Error(Reason::kVersion, "%s has version %d and this release reads %d; run a newer one",
                 path_, state.version(), kVersion);
  }
  // Starting afresh would cut every running pod off, so that is for the operator to decide.
  if (!parsed || state.version() != kVersion || !IsConsistent(state)) {
    return Error(Reason::kInvalid, "%s is damaged; drain this node, then remove the file", path_);
  }
  return state;
}

absl::Status StateFile::Save(const State& state) {
  if (util::MessageDifferencer::Equals(state, saved_)) return absl::OkStatus();
  util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string text;
  if (!util::MessageToJsonString(state, &text, options).ok()) {
    return Error(Reason::kInternal, "cannot write the state as JSON");
  }
  RETURN_IF_ERROR(ReplaceFile(path_, text));
  saved_ = state;
  return absl::OkStatus();
}

}  // namespace rdmareg::plugin
