#include "client/cache/index.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace rdmareg::client {
namespace {

bool Serves(const Registration& registration, const Query& query) {
  if (!registration.indexed) return false;
  if (registration.exact && registration.start == query.start &&
      registration.length == query.length)
    return true;
  return registration.whole && (query.flags & RDMAREG_EXACT) == 0 &&
         registration.start <= query.start &&
         query.start + query.length <= registration.start + registration.length;
}

TEST(IndexTest, AgreesWithASearchOfEveryGrant) {
  std::mt19937_64 random(1);
  std::vector<Registration> registrations(400);
  for (Registration& registration : registrations) {
    registration.buffer = std::make_shared<HostBuffer>(SharedMemory());
    registration.keys = std::make_shared<Keys>();
    registration.start = 1 + random() % (1 << 22);
    registration.length = 1 + random() % (1 << random() % 16);
    registration.exact = random() % 2 == 0;
    registration.whole = !registration.exact || random() % 2 == 0;
  }

  Index index;
  int hits = 0;
  constexpr int kSteps = 20'000;
  for (int step = 0; step < kSteps; ++step) {
    Registration& changed = registrations[random() % registrations.size()];
    changed.indexed = !changed.indexed;
    changed.indexed ? index.Insert(changed) : index.Erase(changed);

    const Registration& near = registrations[random() % registrations.size()];
    Query query{near.start, near.length, 0, random() % 2 == 0 ? RDMAREG_EXACT : 0U};
    if (random() % 2 == 0) {
      query.start += random() % (near.length + 2) - 1;
      query.length = 1 + random() % near.length;
    }
    const IndexEntry* const found = index.Find(query);
    const auto serves = [&](const Registration& registration) {
      return Serves(registration, query);
    };
    ASSERT_TRUE(found != nullptr ? serves(*found->registration)
                                 : std::none_of(registrations.begin(), registrations.end(), serves))
        << "step " << step;
    hits += found != nullptr ? 1 : 0;
  }
  EXPECT_GT(hits, kSteps / 5);
}

}  // namespace
}  // namespace rdmareg::client
