// The patterns with which an operator names NICs and cgroups.
#ifndef RDMAREG_DAEMON_SUPPORT_PATTERN_H_
#define RDMAREG_DAEMON_SUPPORT_PATTERN_H_

#include <fnmatch.h>

#include <algorithm>
#include <span>
#include <string>

namespace rdmareg {

inline bool MatchesPattern(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME) == 0;
}

// A pattern after '^' leaves out what it matches. If there are only such, they select all the rest.
inline bool Selects(std::span<const std::string> patterns, const std::string& name) {
  const auto excludes = [](const std::string& pattern) { return pattern.starts_with('^'); };
  bool selected = std::ranges::all_of(patterns, excludes);
  for (const std::string& pattern : patterns) {
    if (!MatchesPattern(pattern.substr(excludes(pattern) ? 1 : 0), name)) continue;
    if (excludes(pattern)) return false;
    selected = true;
  }
  return selected;
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_PATTERN_H_
