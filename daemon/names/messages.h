// Names as the messages of names.proto, and back.
#ifndef RDMAREG_DAEMON_NAMES_MESSAGES_H_
#define RDMAREG_DAEMON_NAMES_MESSAGES_H_

#include "absl/status/statusor.h"
#include "daemon/names/name_version.h"
#include "proto/names.pb.h"

namespace rdmareg {

void Fill(const NameInfo& info, v1::Name& message);

absl::Status CheckName(const std::string& name);
absl::Status CheckMetadata(const std::string& metadata);
absl::Status CheckRevision(uint64_t revision);
absl::StatusOr<PartTerms> ReadPart(const v1::NamePart& message);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_NAMES_MESSAGES_H_
