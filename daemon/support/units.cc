#include "daemon/support/units.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

constexpr uint64_t kMost = std::numeric_limits<uint64_t>::max();

// `digits` / `divisor`, which is exact where a double would not be.
struct Decimal {
  absl::uint128 Times(uint64_t unit) const { return absl::uint128(digits) * unit / divisor; }

  uint64_t digits = 0;
  uint64_t divisor = 1;
};

struct Term {
  Decimal number;
  absl::string_view unit;
};

// Lower case, with the no-break spaces that come with pasted text made plain.
std::string Normalize(std::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(
      absl::StrReplaceAll({text.data(), text.size()}, {{"\u00a0", " "}, {"\u202f", " "}})));
}

template <typename Predicate>
absl::string_view TakeWhile(absl::string_view& text, Predicate matches) {
  const absl::string_view taken =
      text.substr(0, std::find_if_not(text.begin(), text.end(), matches) - text.begin());
  text.remove_prefix(taken.size());
  return taken;
}

// Takes a number, the letters after it and the space after those. A comma is no part of a number:
// "1,500" means one thing in London and another in Paris.
std::optional<Term> TakeTerm(absl::string_view& text) {
  Term term;
  bool any = false;
  const auto take_digits = [&](bool fraction) {
    for (const char c :
         TakeWhile(text, [](char c) { return absl::ascii_isdigit(c) || c == '_'; })) {
      if (c == '_') continue;
      const uint64_t digit = c - '0';
      if (term.number.digits > (kMost - digit) / 10 || term.number.divisor > kMost / 10)
        return false;
      term.number.digits = term.number.digits * 10 + digit;
      if (fraction) term.number.divisor *= 10;
      any = true;
    }
    return true;
  };
  if (!take_digits(false) || (absl::ConsumePrefix(&text, ".") && !take_digits(true)) || !any) {
    return std::nullopt;
  }
  TakeWhile(text, absl::ascii_isspace);
  term.unit = TakeWhile(text, absl::ascii_isalpha);
  TakeWhile(text, absl::ascii_isspace);
  return term;
}

// 0 if there is no such unit.
uint64_t BytesIn(absl::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const size_t prefix = absl::string_view("kmgtpe").find(unit.front());
  const absl::string_view rest = unit.substr(1);
  const bool binary = rest.empty() || rest == "i" || rest == "ib";
  if (prefix == absl::string_view::npos || (!binary && rest != "b")) return 0;
  uint64_t bytes = 1;
  for (size_t i = 0; i <= prefix; ++i) bytes *= binary ? 1024 : 1000;
  return bytes;
}

uint64_t NanosecondsIn(absl::string_view unit) {
  struct Unit {
    absl::Duration length;
    absl::string_view names[5];
  };
  static constexpr Unit kUnits[] = {
      {absl::Milliseconds(1), {"ms", "msec", "millisecond", "milliseconds"}},
      {absl::Seconds(1), {"s", "sec", "secs", "second", "seconds"}},
      {absl::Minutes(1), {"m", "min", "mins", "minute", "minutes"}},
      {absl::Hours(1), {"h", "hr", "hrs", "hour", "hours"}},
      {absl::Hours(24), {"d", "day", "days"}},
      {absl::Hours(7 * 24), {"w", "week", "weeks"}},
  };
  for (const auto& [length, names] : kUnits) {
    if (!unit.empty() && std::count(std::begin(names), std::end(names), unit) > 0) {
      return absl::ToInt64Nanoseconds(length);
    }
  }
  return 0;
}

}  // namespace

absl::StatusOr<uint64_t> ParseSize(std::string_view text) {
  const std::string normal = Normalize(text);
  absl::string_view rest = normal;
  const std::optional<Term> term = TakeTerm(rest);
  const uint64_t unit = term ? BytesIn(term->unit) : 0;
  if (unit == 0 || !rest.empty() || (unit == 1 && term->number.divisor != 1)) {
    return Error(Reason::kInvalid,
                 R"(expected a size such as "16GiB", "1.5 TB" or "4096", not "%s")", text);
  }
  const absl::uint128 bytes = term->number.Times(unit);
  if (bytes > kMost) return Error(Reason::kInvalid, R"(expected less than 16 EiB, not "%s")", text);
  return absl::Uint128Low64(bytes);
}

absl::StatusOr<uint64_t> ParseRate(std::string_view text) {
  const std::string normal = Normalize(text);
  absl::string_view size = normal;
  const bool ps = absl::ConsumeSuffix(&size, "ps");
  const bool per_second = ps || absl::ConsumeSuffix(&size, "/s");
  const bool spelled = absl::ConsumeSuffix(&size, "bit") || absl::ConsumeSuffix(&size, "bits");
  const bool small_b = absl::EndsWith(size, "b") && text.find('B') == std::string_view::npos;
  const bool capital = std::ranges::any_of(text, absl::ascii_isupper);
  const bool bits = spelled || (small_b && per_second && (ps || capital));
  const bool bare_prefix = size.find_last_of("kmgtp") + 1 == size.size();

  const absl::StatusOr<uint64_t> amount = ParseSize(std::string(size) + (spelled ? "b" : ""));
  if (amount.ok() && (bits || !(small_b || bare_prefix))) return bits ? *amount / 8 : *amount;
  return Error(
      Reason::kInvalid,
      R"(expected a rate in bits such as "25Gbit/s" or in bytes such as "2GB/s", not "%s")", text);
}

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  const std::string normal = Normalize(text);
  absl::string_view rest = normal;
  absl::uint128 nanoseconds = 0;
  bool first = true;
  do {
    const std::optional<Term> term = TakeTerm(rest);
    const bool bare = term && term->unit.empty() && first && rest.empty();
    const uint64_t unit = term ? NanosecondsIn(bare ? "s" : term->unit) : 0;
    if (unit == 0) {
      return Error(Reason::kInvalid,
                   R"(expected a duration such as "10m", "1h30m" or "2 days", not "%s")", text);
    }
    nanoseconds += term->number.Times(unit);
    if (nanoseconds > std::numeric_limits<int64_t>::max()) {
      return Error(Reason::kInvalid, R"(expected less than 292 years, not "%s")", text);
    }
    first = false;
  } while (!rest.empty());
  return absl::Nanoseconds(static_cast<int64_t>(nanoseconds));
}

std::string FormatSize(uint64_t bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  int unit = 0;
  for (; amount >= 1023.95; amount /= 1024) ++unit;
  return absl::StrFormat("%s %s", absl::StripSuffix(absl::StrFormat("%.1f", amount), ".0"),
                         kUnits[unit]);
}

}  // namespace rdmareg
