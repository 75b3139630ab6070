// Reads TOML values as the types that the configuration needs, with errors that say where.
#ifndef RDMAREG_DAEMON_TENANT_CONFIG_VALUE_H_
#define RDMAREG_DAEMON_TENANT_CONFIG_VALUE_H_

#include <toml++/toml.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace rdmareg {

absl::StatusOr<toml::table> ParseToml(std::string_view text, const std::string& file);

// A value and its dotted key. The parsed document must outlive it.
class ConfigValue {
 public:
  using Reader = std::function<absl::Status(const ConfigValue&)>;
  using Schema = std::vector<std::pair<std::string, Reader>>;

  explicit ConfigValue(const toml::node& node, std::string key = "", std::string name = "")
      : node_(&node), key_(std::move(key)), name_(std::move(name)) {}

  // The last part of its key.
  const std::string& name() const { return name_; }
  // "FILE:LINE: KEY"
  std::string where() const;
  bool is_table() const { return node_->is_table(); }
  bool is_integer() const { return node_->is_integer(); }
  // Whether it is this text, in any case.
  bool Is(std::string_view word) const;

  absl::StatusOr<bool> Boolean() const;
  absl::StatusOr<std::string> Text() const;
  absl::StatusOr<uint64_t> Integer(uint64_t most) const;
  absl::StatusOr<uint64_t> Size() const;
  absl::StatusOr<absl::Duration> Duration() const;

  // Any other value counts as a list of one.
  std::vector<ConfigValue> Elements() const;
  // A table's values, in the file's order.
  absl::StatusOr<std::vector<ConfigValue>> Members() const;
  // Hands each of a table's values to its reader. A key that has none is an error.
  absl::Status Read(const Schema& schema) const;

  absl::Status Fail(const std::string& problem) const;
  // "expected `what`, not" this value.
  absl::Status Expected(const std::string& what) const;

  // Adds the location to an error.
  template <typename T>
  absl::StatusOr<T> Locate(absl::StatusOr<T> result) const {
    if (!result.ok()) return Fail(std::string(result.status().message()));
    return result;
  }

 private:
  const toml::node* node_;
  std::string key_;
  std::string name_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_CONFIG_VALUE_H_
