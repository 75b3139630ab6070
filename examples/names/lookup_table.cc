// A table that is built once and then found by every later run, with the same keys.
#include <chrono>
#include <cstdint>
#include <iostream>
#include <rdmareg.hpp>

namespace {

constexpr char kName[] = "example/squares";
constexpr uint64_t kEntries = 1 << 16;

rdmareg::Result<rdmareg::NamedLease> Build(const rdmareg::Names& names) {
  auto made = names.Create(kName, kEntries * sizeof(uint64_t),
                           {.access = RDMAREG_ACCESS_REMOTE_READ,
                            .metadata = "squares",
                            .ttl = std::chrono::minutes(10)});
  if (!made.ok()) return made;
  auto* const table = reinterpret_cast<uint64_t*>(made->data());
  for (uint64_t i = 0; i < kEntries; ++i) table[i] = i * i;
  if (rdmareg::Status committed = made->Commit(); !committed.ok()) return committed;
  return made;
}

}  // namespace

int main() try {
  rdmareg::Client client = *rdmareg::Client::Connect();
  const rdmareg::Names names(client);
  // Of any number of processes that start together, one builds and the others wait for it.
  rdmareg::Result<rdmareg::NamedLease> lease = Build(names);
  const bool found = lease.status().reason() == RDMAREG_EXISTS;
  if (found) lease = names.Open(kName, {.wait = std::chrono::minutes(1)});

  const auto* const table = reinterpret_cast<const uint64_t*>(lease->data());
  std::cout << (found ? "found " : "built ") << lease->metadata() << " at address "
            << lease->segment()->address << ": the last is " << table[kEntries - 1] << "\n";
  return 0;
} catch (const rdmareg::Exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
