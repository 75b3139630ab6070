#ifndef RDMAREG_CLIENT_PYTHON_BINDING_PAGES_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_PAGES_H_

#include "client/python/binding/lease.h"
#include "client/python/binding/remote.h"

namespace rdmareg::python {

// An rdmareg.Pages as an argument.
struct Pages {
  bool Load(PyObject* fields) {
    Ref local, far;
    return Unpack(fields, lease, remote, local, far, lengths) &&
           LoadNumbers(local.get(), "local_offsets", local_offsets) &&
           LoadNumbers(far.get(), "remote_offsets", remote_offsets) &&
           (local_offsets.size() == remote_offsets.size() ||
            Fail(RDMAREG_INVALID, "%zu local_offsets came with %zu remote_offsets",
                 local_offsets.size(), remote_offsets.size())) &&
           lengths.Match(local_offsets.size(), "local_offsets");
  }

  // The result points into `lists`.
  static std::vector<rdmareg_pages> ForC(const std::vector<Pages>& lists) {
    std::vector<rdmareg_pages> pages;
    for (const Pages& list : lists) {
      pages.push_back({.lease = *list.lease,
                       .remote = *list.remote,
                       .local_offsets = list.local_offsets.data(),
                       .remote_offsets = list.remote_offsets.data(),
                       .lengths = list.lengths.uniform ? nullptr : list.lengths.each.data(),
                       .page_bytes = *list.lengths.all,
                       .count = list.local_offsets.size()});
    }
    return pages;
  }

  BorrowedLease lease;
  Handle<Remote> remote;
  std::vector<uint64_t> local_offsets, remote_offsets;
  PageLengths lengths;
};

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_PAGES_H_
