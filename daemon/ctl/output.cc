#include "daemon/ctl/output.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>

#include <cstdio>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"

namespace rdmareg::ctl {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

constexpr uint64_t kNoLimit = std::numeric_limits<uint64_t>::max();

bool verdict_printed = false;

Json ToJson(const Message& message);

// `index` is ignored unless the field is repeated.
Json ToJson(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
#define READ(Type)                                                            \
  (field->is_repeated() ? reflection.GetRepeated##Type(message, field, index) \
                        : reflection.Get##Type(message, field))
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      return READ(Bool);
    case FieldDescriptor::CPPTYPE_INT32:
      return READ(Int32);
    case FieldDescriptor::CPPTYPE_INT64:
      return READ(Int64);
    case FieldDescriptor::CPPTYPE_UINT32:
      return READ(UInt32);
    case FieldDescriptor::CPPTYPE_UINT64: {
      const uint64_t value = READ(UInt64);
      if (field->type() == FieldDescriptor::TYPE_FIXED64) return absl::StrFormat("%016x", value);
      return value == kNoLimit ? Json() : Json(value);
    }
    case FieldDescriptor::CPPTYPE_FLOAT:
      return READ(Float);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return READ(Double);
    case FieldDescriptor::CPPTYPE_ENUM:
      return READ(Enum)->name();
    case FieldDescriptor::CPPTYPE_STRING:
      return field->type() == FieldDescriptor::TYPE_BYTES ? absl::Base64Escape(READ(String))
                                                          : READ(String);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(READ(Message));
  }
#undef READ
  return nullptr;
}

Json ToJson(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* const field = message.GetDescriptor()->field(i);
    if (!field->is_repeated()) {
      object[field->name()] = ToJson(message, field, 0);
      continue;
    }
    if (field->is_map()) {
      std::map<std::string, Json> sorted;
      for (int j = 0; j < message.GetReflection()->FieldSize(message, field); ++j) {
        const Json entry = ToJson(message, field, j);
        sorted[entry["key"].get<std::string>()] = entry["value"];
      }
      object[field->name()] = sorted;
      continue;
    }
    Json& array = object[field->name()] = Json::array();
    for (int j = 0; j < message.GetReflection()->FieldSize(message, field); ++j) {
      array.push_back(ToJson(message, field, j));
    }
  }
  return object;
}

}  // namespace

// RunCommandLine reports a failure to write.
void Print(std::string_view text) { (void)std::fwrite(text.data(), 1, text.size(), stdout); }

void PrintJson(const Json& object) {
  verdict_printed = object.contains("ok");
  // As ASCII, so that no text in it can drive a terminal.
  const std::string text = object.dump(-1, ' ', true, Json::error_handler_t::replace);
  Print(absl::StrCat("{\"format\":", kJsonFormat, object.empty() ? "" : ","));
  Print(std::string_view(text).substr(1));
  Print("\n");
}

void PrintJson(const Message& message) { PrintJson(ToJson(message)); }

void PrintJsonFailure(const absl::Status& failure) {
  if (verdict_printed) return;
  PrintJson(Json{
      {"ok", false},
      {"error",
       {{"reason", ReasonName(ReasonOf(failure))}, {"message", std::string(failure.message())}}}});
}

std::string FormatAge(uint64_t seconds) {
  const uint64_t minutes = seconds / 60;
  const uint64_t hours = minutes / 60;
  if (minutes == 0) return absl::StrFormat("%ds", seconds);
  if (hours == 0) return absl::StrFormat("%dm%02ds", minutes, seconds % 60);
  if (hours < 24) return absl::StrFormat("%dh%02dm", hours, minutes % 60);
  return absl::StrFormat("%dd%02dh", hours / 24, hours % 24);
}

std::string Count(uint64_t count, const std::string& noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string FormatAmount(std::string_view resource, uint64_t amount) {
  if (amount == kNoLimit) return "unlimited";
  return resource.ends_with("bytes") ? FormatSize(amount) : absl::StrCat(amount);
}

}  // namespace rdmareg::ctl
