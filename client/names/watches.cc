#include "client/names/watches.h"

#include "client/wire/names.h"

namespace rdmareg::client::names {
namespace {

constexpr char kLate[] = "another thread is still changing this client's watches";

}  // namespace

Status Watches::Add(Connection& connection, const std::string& name) {
  const TimedLock lock(changing_, connection.NewDeadline(), kLate);
  RDMAREG_TRY(lock.status());
  RDMAREG_TRY(WatchName(connection, name, true));
  serials_[name] = connection.serial();
  return {};
}

Status Watches::Remove(Connection& connection, const std::string& name) {
  const TimedLock lock(changing_, connection.NewDeadline(), kLate);
  RDMAREG_TRY(lock.status());
  serials_.erase(name);
  return WatchName(connection, name, false);
}

Status Watches::Renew(Connection& connection) {
  const TimedLock lock(changing_, connection.NewDeadline(), kLate);
  RDMAREG_TRY(lock.status());
  for (auto& [name, serial] : serials_) {
    if (serial != connection.serial()) RDMAREG_TRY(WatchName(connection, name, true));
    serial = connection.serial();
  }
  return {};
}

}  // namespace rdmareg::client::names
