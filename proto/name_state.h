// The state file of a name: a memfd that says which version the name's memory holds, and whether
// all of it does. The daemon writes it. Clients read it, and take open file description (OFD) locks
// on its first bytes.
//
// The kernel keeps these locks, not the daemon. So a lock ends with its process, however that dies,
// and lasts through a restart of the daemon and through the closing of its client.
#ifndef RDMAREG_PROTO_NAME_STATE_H_
#define RDMAREG_PROTO_NAME_STATE_H_

#include <fcntl.h>

#include <cstdint>

#include "proto/name_rules.h"

namespace rdmareg::proto {

inline constexpr uint32_t kNameStateFormat = 1;

struct NameState {
  uint32_t format = kNameStateFormat;
  uint32_t metadata_bytes = 0;
  uint64_t revision = 0;
  uint64_t update = 0;  // If not 0, the update that began and has not finished.
  uint64_t change = 0;  // Differs after each write of the file, even if the revision comes back.
  char metadata[kMaxNameMetadataBytes] = {};
};

// The bytes that are locked. Readers lock shared, and a writer exclusively.
enum class NameLockByte : uint8_t {
  // Locked first, and until kContents is. So a writer that waits keeps new readers out, and readers
  // that wait keep the next writer out.
  kEntry = 0,
  kContents = 1,
  kHold = 2,  // While anybody has it locked, the name's time limit does not run.
};

// `type` is F_RDLCK, F_WRLCK or F_UNLCK.
inline struct flock LockOn(NameLockByte byte, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(byte), .l_len = 1};
}

}  // namespace rdmareg::proto

#endif  // RDMAREG_PROTO_NAME_STATE_H_
