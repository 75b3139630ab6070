// What particular providers of rdma-core get wrong, or lack, in some releases.
#ifndef RDMAREG_DAEMON_DEVICE_VERBS_QUIRKS_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_QUIRKS_H_

#include <string_view>

namespace rdmareg {

// The release that this process has loaded, such as 44, or 0 if that cannot be told.
int RdmaCoreRelease();

struct Quirks {
  // An unknown release counts as the oldest.
  static Quirks Of(std::string_view provider, int release = RdmaCoreRelease());

  bool wrong_fetch_and_add = false;  // The operand goes into the wrong field.
  bool stale_after_reset = false;    // A reset leaves queue indices and completions behind.
  bool empty_takes_length = false;   // In a chain, an empty request has the last one's length.
  bool copies_receives = false;      // The CPU copies a short message to its receive's address.
  int first_with_dmabuf = 0;         // The release, or 0 if we know of none.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_QUIRKS_H_
