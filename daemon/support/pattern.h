// The patterns with which an operator names NICs and cgroups.
#ifndef RDMAREG_DAEMON_SUPPORT_PATTERN_H_
#define RDMAREG_DAEMON_SUPPORT_PATTERN_H_

#include <fnmatch.h>

#include <string>

namespace rdmareg {

inline bool MatchesPattern(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), FNM_PATHNAME) == 0;
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SUPPORT_PATTERN_H_
