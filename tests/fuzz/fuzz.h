#ifndef RDMAREG_TESTS_FUZZ_FUZZ_H_
#define RDMAREG_TESTS_FUZZ_FUZZ_H_

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>

// Fails the run, as a crash does, unless the property holds.
#define REQUIRE(property)                                                 \
  do {                                                                    \
    if (!(property)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #property); \
      std::abort();                                                       \
    }                                                                     \
  } while (false)

// Each fuzzer defines this.
void Fuzz(FuzzedDataProvider& input);

// NOLINTNEXTLINE(misc-definitions-in-headers): each program includes this once.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Fuzz(input);
  return 0;
}

inline std::span<const std::byte> BytesOf(const std::string& text) {
  return std::as_bytes(std::span(text));
}

#endif  // RDMAREG_TESTS_FUZZ_FUZZ_H_
