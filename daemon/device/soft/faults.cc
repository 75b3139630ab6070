#include "daemon/device/soft/faults.h"

#include <sys/stat.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "daemon/device/sysfs.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

const char* NameOf(DriverCall call) {
  constexpr std::array kNames = {"register", "deregister", "create", "connect", "reset"};
  return kNames[static_cast<size_t>(call)];
}

// Returns the file's version, which is empty if there is no file, and its rule.
std::pair<std::string, FaultRule> ReadRule(const std::string& path) {
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) return {"", {.times = 0}};
  const std::string text = ReadAttribute(path).value_or("");
  FaultRule rule;
  for (absl::string_view word : absl::StrSplit(text, absl::ByAnyChar(" ,\n"), absl::SkipEmpty())) {
    const auto sets = [&](const char* prefix, auto& field) {
      return absl::ConsumePrefix(&word, prefix) && absl::SimpleAtoi(word, &field);
    };
    if (!sets("skip=", rule.skip) && !sets("times=", rule.times) && !sets("errno=", rule.error)) {
      rule = {};  // A misspelt rule affects every call, so that it is noticed.
      break;
    }
  }
  return {absl::StrCat(file.st_ctim.tv_sec, ".", file.st_ctim.tv_nsec, " ", text), rule};
}

}  // namespace

void Faults::Injection::Set(FaultRule next) {
  rule = next;
  ++generation;
}

bool Faults::Injection::Applies() {
  if (rule.times == 0) return false;
  if (rule.skip > 0) {
    --rule.skip;
    return false;
  }
  --rule.times;
  return true;
}

void Faults::Fail(DriverCall call, FaultRule rule) {
  const absl::MutexLock lock(&mu_);
  StateOf(call).fail.Set(rule);
}

void Faults::Hang(DriverCall call, FaultRule rule) {
  const absl::MutexLock lock(&mu_);
  StateOf(call).hang.Set(rule);
}

void Faults::Clear(DriverCall call) {
  Fail(call, {.times = 0});
  Hang(call, {.times = 0});
}

bool Faults::WaitUntilHung(int calls) {
  const absl::MutexLock lock(&mu_);
  const auto enough = [&]() ABSL_SHARED_LOCKS_REQUIRED(mu_) { return hung_ >= calls; };
  return mu_.AwaitWithTimeout(absl::Condition(&enough), absl::Minutes(1));
}

uint64_t Faults::count(DriverCall call) const {
  const absl::MutexLock lock(&mu_);
  return states_[static_cast<size_t>(call)].count;
}

void Faults::Reload(DriverCall call) {
  if (directory_.empty()) return;
  const absl::MutexLock one_at_a_time(&reloading_);
  const auto fail = ReadRule(absl::StrCat(directory_, "/fail_", NameOf(call)));
  const auto hang = ReadRule(absl::StrCat(directory_, "/hang_", NameOf(call)));
  const auto apply = [](const auto& read, Injection& to) {
    if (std::exchange(to.file, read.first) != read.first) to.Set(read.second);
  };
  const absl::MutexLock lock(&mu_);
  apply(fail, StateOf(call).fail);
  apply(hang, StateOf(call).hang);
}

absl::Status Faults::Enter(DriverCall call) {
  Reload(call);
  const absl::MutexLock lock(&mu_);
  State& state = StateOf(call);
  ++state.count;
  if (state.hang.Applies()) {
    ++hung_;
    const uint64_t generation = state.hang.generation;
    const auto released = [&] { return state.hang.generation != generation; };
    while (!mu_.AwaitWithTimeout(absl::Condition(&released), absl::Milliseconds(20))) {
      mu_.Unlock();
      Reload(call);
      mu_.Lock();
    }
    --hung_;
  }
  if (!state.fail.Applies()) return absl::OkStatus();
  return SystemError(Reason::kDevice, state.fail.rule.error,
                     absl::StrCat("injected failure to ", NameOf(call)));
}

}  // namespace rdmareg
