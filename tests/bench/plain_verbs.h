#ifndef RDMAREG_TESTS_BENCH_PLAIN_VERBS_H_
#define RDMAREG_TESTS_BENCH_PLAIN_VERBS_H_

#include <infiniband/verbs.h>

#include "tests/bench/side.h"

namespace rdmareg::bench {

// A domain on the first NIC, and two queue pairs in it that are connected to each other. Its verbs
// objects last as long as the process.
class PlainVerbs {
 public:
  static constexpr int kDepth = 1024;

  PlainVerbs();

  ibv_pd* pd() const { return pd_; }
  const ibv_mr* Register(void* memory, size_t bytes) const;
  // Posts all the pages at once, and waits for the last, which alone is signalled.
  void Write(const ibv_mr& source, const ibv_mr& target, const Scatter& scatter);

 private:
  void Connect(ibv_qp* pair, const ibv_qp* other);

  ibv_context* context_;
  ibv_pd* pd_;
  ibv_comp_channel* channel_;
  ibv_cq* queue_;
  ibv_qp* pairs_[2];
};

}  // namespace rdmareg::bench

#endif  // RDMAREG_TESTS_BENCH_PLAIN_VERBS_H_
