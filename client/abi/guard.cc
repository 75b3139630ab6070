#include "client/abi/guard.h"

#include <cxxabi.h>

#include <array>
#include <exception>
#include <new>
#include <span>
#include <string_view>

#include "base/version.h"
#include "client/support/interrupt.h"

namespace rdmareg::client {
namespace {

// Anything larger is an uninitialised `size`, not a struct from the future.
constexpr size_t kMaxStructBytes = 4096;

// Of fixed size, so that running out of memory can be reported, and no destructor has to run.
thread_local std::array<char, 1024> last_error;

rdmareg_reason Remember(Reason reason, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return static_cast<rdmareg_reason>(reason);
}

Result<size_t> SizeOf(const void* theirs) {
  RDMAREG_TRY(NotNull(theirs, "the struct"));
  size_t size = 0;
  std::memcpy(&size, theirs, sizeof size);
  if (size >= sizeof size && size <= kMaxStructBytes && size % alignof(uint32_t) == 0) return size;
  return Fail(Reason::kInvalid, "a struct's `size` is %zu; set it to the struct's sizeof", size);
}

}  // namespace

rdmareg_reason Report(const Status& failure) {
  RDMAREG_LOG("%s: %s", ReasonName(failure.reason()), failure.message().c_str());
  return Remember(failure.reason(), failure.message());
}

rdmareg_reason ReportException() {
  try {
    throw;
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (const std::bad_alloc&) {
    return Remember(Reason::kExhausted, "the process is out of memory");
  } catch (const std::exception& exception) {
    return Remember(Reason::kInternal, exception.what());
  } catch (...) {
    return Remember(Reason::kInternal, "an unknown exception");
  }
}

Status CopySized(const void* theirs, void* ours, size_t our_size) {
  RDMAREG_ASSIGN(const size_t size, SizeOf(theirs));
  const size_t known = std::min(size, our_size);
  const auto tail = std::span(static_cast<const char*>(theirs), size).subspan(known);
  if (std::any_of(tail.begin(), tail.end(), [](char byte) { return byte != 0; })) {
    return Fail(Reason::kVersion, "an option is set that librdmareg %s lacks; upgrade the library",
                RDMAREG_RELEASE);
  }
  std::memcpy(ours, theirs, known);
  return {};
}

Status FillSized(const void* ours, size_t our_size, void* theirs) {
  RDMAREG_ASSIGN(const size_t size, SizeOf(theirs));
  std::memset(theirs, 0, size);
  std::memcpy(theirs, ours, std::min(size, our_size));
  std::memcpy(theirs, &size, sizeof size);
  return {};
}

}  // namespace rdmareg::client

const char* rdmareg_version() { return RDMAREG_RELEASE; }

const char* rdmareg_reason_name(rdmareg_reason reason) {
  return rdmareg::ReasonName(static_cast<rdmareg::Reason>(reason));
}

const char* rdmareg_last_error() { return rdmareg::client::last_error.data(); }

void rdmareg_set_interrupt_check(int (*check)(void*), void* context) {
  rdmareg::client::InterruptPoll::SetCheck(check, context);
}
