// Opens one slot of a larger block to a peer's writes, and prints what that peer needs.
//
//   c++ -std=c++17 register.cc -lrdmareg
#include <cstdlib>
#include <iostream>
#include <rdmareg.hpp>

int main() try {
  constexpr size_t kSlot = 1 << 20;
  rdmareg::Client client = rdmareg::Client::Connect().value();
  const rdmareg::Lease block = client.Allocate(4 * kSlot).value();

  // With remote write, the key reaches these bytes and no others.
  const rdmareg::Lease slot =
      client.Register(block.data() + kSlot, kSlot, {RDMAREG_ACCESS_REMOTE_WRITE}).value();

  const auto segments = slot.segments().value();
  for (const rdmareg_segment& segment : segments) {
    std::cout << std::dec << segment.length << " bytes at " << std::hex << std::showbase
              << segment.address << " with rkey " << segment.rkey << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
