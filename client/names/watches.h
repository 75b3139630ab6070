#ifndef RDMAREG_CLIENT_NAMES_WATCHES_H_
#define RDMAREG_CLIENT_NAMES_WATCHES_H_

#include <cstdint>
#include <map>
#include <string>

#include "client/support/mutex.h"
#include "client/wire/connection.h"

namespace rdmareg::client::names {

// The names that a client watches, so that a new connection can be told of them. Thread-safe.
class Watches {
 public:
  Status Add(Connection& connection, const std::string& name);
  Status Remove(Connection& connection, const std::string& name);
  // Asks for those that were asked for on another connection.
  Status Renew(Connection& connection);

 private:
  TimedMutex changing_;
  std::map<std::string, uint64_t> serials_;  // Of each name's connection. Guarded by `changing_`.
};

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_WATCHES_H_
