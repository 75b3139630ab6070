// What the C functions that take names share.
#ifndef RDMAREG_CLIENT_ABI_NAMES_H_
#define RDMAREG_CLIENT_ABI_NAMES_H_

#include <string>
#include <vector>

#include "client/wire/names.h"
#include "proto/peer_formats.h"

namespace rdmareg::client::names {

Status CheckFlags(uint32_t flags, uint32_t known);
Status CheckSpelling(const char* name);
Result<std::string> ReadMetadata(const void* metadata, size_t length);
Result<NameOptions> OptionsOf(const rdmareg_name_options& given);
// An exported part or stamp, as a peer sees it on one device.
Result<proto::RemoteMemory> RemoteOf(const Keys& keys, const char* device);
// For rdmareg_name_listing_free.
const rdmareg_name_listing* NewListing(std::vector<NameInfo> names);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_ABI_NAMES_H_
