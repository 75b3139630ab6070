#include "daemon/tenant/config_value.h"

#include <algorithm>
#include <numeric>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"

namespace rdmareg {
namespace {

// Keeps an error to one line of a terminal or so, whatever the file holds.
std::string Abridge(absl::string_view text) {
  constexpr size_t kMost = 80;
  return absl::StrCat(text.substr(0, kMost), text.size() > kMost ? "..." : "");
}

size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == b[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string Suggest(const std::string& unknown, const ConfigValue::Schema& schema) {
  const std::string wanted = absl::AsciiStrToLower(unknown);
  const auto distance = [&](const std::string& key) {
    if (key.ends_with("." + wanted)) return size_t{0};
    const bool part = absl::StrContains(key, wanted) || absl::StrContains(wanted, key);
    const size_t edits = EditDistance(wanted, key);
    return part && wanted.size() > 2 ? std::min<size_t>(edits, 2) : edits;
  };
  std::vector<std::string> keys;
  for (const auto& [key, reader] : schema) keys.push_back(key);
  const std::string& nearest =
      *std::min_element(keys.begin(), keys.end(),
                        [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
  if (distance(nearest) <= std::max<size_t>(2, nearest.size() / 3)) {
    return absl::StrCat("did you mean `", nearest, "`?");
  }
  std::erase_if(keys, [](const std::string& key) { return absl::StrContains(key, '.'); });
  return "expected one of " + absl::StrJoin(keys, ", ");
}

// The parser speaks of its grammar. These are the mistakes that people make.
std::string Remedy(absl::string_view line) {
  if (absl::StrContains(line, "\u201c") || absl::StrContains(line, "\u2018")) {
    return "; use straight quotes, not typographic ones";
  }
  if (absl::StrContains(line, "\u00a0")) return "; replace the no-break space with a plain one";
  const size_t equals = line.find('=');
  if (equals == absl::string_view::npos) return "";
  const absl::string_view value = line.substr(equals, line.find('#', equals) - equals);
  const bool bare = value.find_first_of("\"'") == absl::string_view::npos &&
                    std::any_of(value.begin(), value.end(), absl::ascii_isalnum);
  return bare ? "; text, sizes and durations go in quotes, and true and false in lower case" : "";
}

}  // namespace

absl::StatusOr<toml::table> ParseToml(std::string_view text, const std::string& file) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return Error(Reason::kInvalid, "%s:1: expected UTF-8, not UTF-16; save the file as UTF-8",
                 file);
  }
  try {
    return toml::parse(text, file);
  } catch (const toml::parse_error& error) {
    const std::vector<absl::string_view> lines =
        absl::StrSplit(absl::string_view(text.data(), text.size()), '\n');
    const size_t number = std::clamp<size_t>(error.source().begin.line, 1, lines.size());
    const absl::string_view line = absl::StripAsciiWhitespace(lines[number - 1]);
    const bool grammar = !absl::StrContains(error.what(), "redefine");
    return Error(Reason::kInvalid, "%s:%d: `%s`: %s%s", file, number, Abridge(line), error.what(),
                 grammar ? Remedy(line) : "");
  }
}

bool ConfigValue::Is(std::string_view word) const {
  return node_->is_string() && absl::AsciiStrToLower(node_->as_string()->get()) == word;
}

absl::StatusOr<bool> ConfigValue::Boolean() const {
  if (!node_->is_boolean()) return Expected("true or false");
  return node_->as_boolean()->get();
}

absl::StatusOr<std::string> ConfigValue::Text() const {
  if (!node_->is_string() || node_->as_string()->get().empty()) return Expected("text");
  const std::string& text = node_->as_string()->get();
  if (absl::StrContains(text, '\0')) return Expected("text without a null character");
  return text;
}

absl::StatusOr<uint64_t> ConfigValue::Integer(uint64_t most) const {
  // Templates quote everything, so digits in quotes are a number too.
  int64_t value = node_->is_integer() ? node_->as_integer()->get() : -1;
  if (node_->is_string()) {
    const std::string& text = node_->as_string()->get();
    const bool hex = absl::StartsWithIgnoreCase(text, "0x");
    if (!(hex ? absl::SimpleHexAtoi(text, &value) : absl::SimpleAtoi(text, &value))) value = -1;
  }
  if (value < 0 || std::cmp_greater(value, most)) {
    return Expected(absl::StrCat("a whole number from 0 to ", most));
  }
  return value;
}

absl::StatusOr<uint64_t> ConfigValue::Size() const {
  if (node_->is_string()) return Locate(ParseSize(node_->as_string()->get()));
  if (node_->is_integer() && node_->as_integer()->get() >= 0) return node_->as_integer()->get();
  return Expected(R"(a size such as "16GiB", or a number of bytes)");
}

absl::StatusOr<absl::Duration> ConfigValue::Duration() const {
  if (Is("unlimited")) return absl::InfiniteDuration();
  if (node_->is_string()) return Locate(ParseDuration(node_->as_string()->get()));
  if (node_->is_integer()) return Locate(ParseDuration(absl::StrCat(node_->as_integer()->get())));
  return Expected(R"(a duration such as "10m", a number of seconds, or "unlimited")");
}

std::vector<ConfigValue> ConfigValue::Elements() const {
  if (!node_->is_array()) return {*this};
  std::vector<ConfigValue> elements;
  for (const toml::node& element : *node_->as_array()) elements.emplace_back(element, key_, name_);
  return elements;
}

absl::StatusOr<std::vector<ConfigValue>> ConfigValue::Members() const {
  if (!node_->is_table()) return Expected(absl::StrCat("a table, as in [", key_, "]"));
  std::vector<ConfigValue> members;
  for (const auto& [key, value] : *node_->as_table()) {
    const std::string name(key.str());
    members.emplace_back(value, absl::StrCat(key_, key_.empty() ? "" : ".", Abridge(name)), name);
  }
  std::sort(members.begin(), members.end(), [](const ConfigValue& a, const ConfigValue& b) {
    return a.node_->source().begin < b.node_->source().begin;
  });
  return members;
}

absl::Status ConfigValue::Read(const Schema& schema) const {
  ASSIGN_OR_RETURN(const std::vector<ConfigValue> members, Members());
  for (const ConfigValue& member : members) {
    const auto entry = std::find_if(schema.begin(), schema.end(),
                                    [&](const auto& known) { return known.first == member.name_; });
    if (entry == schema.end()) return member.Fail("unknown key; " + Suggest(member.name_, schema));
    RETURN_IF_ERROR(entry->second(member));
  }
  return absl::OkStatus();
}

std::string ConfigValue::where() const {
  const toml::source_region& source = node_->source();
  return absl::StrFormat("%s:%d: %s", source.path ? *source.path : "", source.begin.line, key_);
}

absl::Status ConfigValue::Fail(const std::string& problem) const {
  return Error(Reason::kInvalid, "%s: %s", where(), problem);
}

absl::Status ConfigValue::Expected(const std::string& what) const {
  std::ostringstream found;
  if (node_->is_table() || node_->is_array()) {
    found << (node_->is_table() ? "a table" : "a list");
  } else {
    found << toml::toml_formatter(*node_, toml::format_flags::allow_unicode_strings);
  }
  return Fail(absl::StrCat("expected ", what, ", not ", Abridge(found.str())));
}

}  // namespace rdmareg
