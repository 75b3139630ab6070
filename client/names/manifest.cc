#include "client/names/manifest.h"

#include <sodium.h>

#include <charconv>
#include <cinttypes>

#include "client/names/json.h"

namespace rdmareg::client::names {
namespace {

constexpr std::string_view kMagic = "rdmareg-manifest ";
constexpr uint32_t kFormat = 1;
constexpr char kWhat[] = "the manifest";
constexpr char kRemedy[] = "fetch it again";

// The CRC-32 of zlib, in hexadecimal.
std::string Checksum(std::string_view bytes) {
  uint32_t crc = UINT32_MAX;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0xEDB88320 : 0);
  }
  return Format("%08x", ~crc);
}

std::string Quoted(const std::string& text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

std::string ToBase64(std::string_view bytes) {
  std::string text(sodium_base64_encoded_len(bytes.size(), sodium_base64_VARIANT_ORIGINAL), '\0');
  sodium_bin2base64(text.data(), text.size(), reinterpret_cast<const uint8_t*>(bytes.data()),
                    bytes.size(), sodium_base64_VARIANT_ORIGINAL);
  text.pop_back();
  return Quoted(text);
}

std::string FromBase64(const Json& value) {
  const auto& text = value.get_ref<const std::string&>();
  std::string bytes(text.size(), '\0');
  size_t length = 0;
  Expect(sodium_base642bin(reinterpret_cast<uint8_t*>(bytes.data()), bytes.size(), text.data(),
                           text.size(), nullptr, &length, nullptr,
                           sodium_base64_VARIANT_ORIGINAL) == 0,
         "a field is not in Base64");
  bytes.resize(length);
  return bytes;
}

Result<proto::RemoteMemory> RemoteOf(const Json& value) {
  proto::RemoteMemory memory;
  const auto error = proto::Decode(FromBase64(value), memory);
  if (error && error->reason == Reason::kVersion) return Status(error->reason, error->message);
  Expect(!error, "a remote descriptor is malformed");
  return memory;
}

template <typename Number>
bool ParseNumber(std::string_view text, Number& number, int base) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
  return error == std::errc() && end == text.end();
}

Result<Manifest> FromFields(const Json& fields) {
  Manifest manifest{.name = fields.at("name").get<std::string>(),
                    .version = Unsigned(fields.at("version")),
                    .metadata = FromBase64(fields.at("metadata"))};
  Expect(ParseNumber(fields.at("epoch").get_ref<const std::string&>(), manifest.epoch, 16),
         "its epoch is not in hexadecimal");
  for (const Json& part : fields.at("parts").get_ref<const Json::array_t&>()) {
    RDMAREG_ASSIGN(proto::RemoteMemory remote, RemoteOf(part.at("remote")));
    const Json& gpu = part.at("gpu");
    manifest.parts.push_back({std::move(remote), gpu.is_null() ? "" : gpu.get<std::string>()});
  }
  RDMAREG_ASSIGN(manifest.stamp, RemoteOf(fields.at("stamp")));
  uint64_t stamp_bytes = 0;
  for (const proto::RemoteSegment& segment : manifest.stamp.segments) stamp_bytes += segment.length;
  Expect(!manifest.parts.empty() && stamp_bytes >= kStampBytes, "it lacks its parts or its stamp");
  return manifest;
}

// Takes the text up to the next space, and that space.
std::string_view TakeWord(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

}  // namespace

Result<Manifest> Manifest::Parse(std::string_view text) {
  const auto damaged = [](const char* why) {
    return Fail(Reason::kInvalid, "%s is damaged (%s); %s", kWhat, why, kRemedy);
  };
  constexpr std::string_view kSpace = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  text = text.substr(0, text.find_last_not_of(kSpace) + 1);

  if (!text.starts_with(kMagic)) return damaged("it does not start as one does");
  text.remove_prefix(kMagic.size());
  uint32_t format = 0;
  if (!ParseNumber(TakeWord(text), format, 10) || format == 0) return damaged("it has no format");
  if (format > kFormat) {
    return Fail(Reason::kVersion, "the manifest has format %u; upgrade rdmareg", format);
  }
  const std::string_view checksum = TakeWord(text);
  if (checksum != Checksum(text)) return damaged("its checksum is wrong");
  return ReadJson(text, kWhat, kRemedy, FromFields);
}

// The order and the spacing are those of the first release, which used Python's `json`.
std::string Manifest::Serialize() const {
  std::string listed;
  for (const Part& part : parts) {
    listed += Format(R"(%s{"remote": %s, "gpu": %s})", listed.empty() ? "" : ", ",
                     ToBase64(proto::Encode(part.remote)).c_str(),
                     part.gpu.empty() ? "null" : Quoted(part.gpu).c_str());
  }
  const std::string body = Format(R"({"name": %s, "version": %)" PRIu64 R"(, "epoch": "%)" PRIx64
                                  R"(", "metadata": %s, "parts": [%s], "stamp": %s})",
                                  Quoted(name).c_str(), version, epoch, ToBase64(metadata).c_str(),
                                  listed.c_str(), ToBase64(proto::Encode(stamp)).c_str());
  return std::string(kMagic) + std::to_string(kFormat) + ' ' + Checksum(body) + ' ' + body;
}

}  // namespace rdmareg::client::names
