#include "client/cache/index.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace rdmareg::client {
namespace {

bool Serves(const Grant& grant, const Query& query) {
  if (!grant.indexed) return false;
  if (grant.exact && grant.start == query.start && grant.length == query.length) return true;
  return grant.whole && (query.flags & RDMAREG_EXACT) == 0 && grant.start <= query.start &&
         query.start + query.length <= grant.start + grant.length;
}

TEST(IndexTest, AgreesWithASearchOfEveryGrant) {
  std::mt19937_64 random(1);
  std::vector<Grant> grants(400);
  for (Grant& grant : grants) {
    grant.buffer = std::make_shared<HostBuffer>(SharedMemory());
    grant.keys = std::make_shared<Keys>();
    grant.start = 1 + random() % (1 << 22);
    grant.length = 1 + random() % (1 << random() % 16);
    grant.exact = random() % 2 == 0;
    grant.whole = !grant.exact || random() % 2 == 0;
  }

  Index index;
  int hits = 0;
  constexpr int kSteps = 20'000;
  for (int step = 0; step < kSteps; ++step) {
    Grant& changed = grants[random() % grants.size()];
    changed.indexed = !changed.indexed;
    changed.indexed ? index.Insert(changed) : index.Erase(changed);

    const Grant& near = grants[random() % grants.size()];
    Query query{near.start, near.length, 0, random() % 2 == 0 ? RDMAREG_EXACT : 0U};
    if (random() % 2 == 0) {
      query.start += random() % (near.length + 2) - 1;
      query.length = 1 + random() % near.length;
    }
    const Listing* const found = index.Find(query);
    const auto serves = [&](const Grant& grant) { return Serves(grant, query); };
    ASSERT_TRUE(found != nullptr ? serves(*found->grant)
                                 : std::none_of(grants.begin(), grants.end(), serves))
        << "step " << step;
    hits += found != nullptr ? 1 : 0;
  }
  EXPECT_GT(hits, kSteps / 5);
}

}  // namespace
}  // namespace rdmareg::client
