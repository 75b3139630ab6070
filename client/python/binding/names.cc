// Named buffers.
#include "client/python/binding/names.h"

#include <cmath>

#include "client/python/binding/endpoint.h"

namespace rdmareg::python {
namespace {

using Size = Unsigned<size_t, "the size">;
using EndpointId = Unsigned<uint64_t, "the endpoint's id">;

double Seconds(uint64_t milliseconds) {
  return milliseconds >= RDMAREG_NO_TIME_LIMIT ? HUGE_VAL : milliseconds / 1e3;
}

Ref PartOf(const rdmareg_name_part* part) {
  const char* const kind =
      NameOf(part->kind,
             {{RDMAREG_PART_HOST, "host"}, {RDMAREG_PART_GPU, "gpu"}, {RDMAREG_PART_IPC, "ipc"}});
  return Make(
      "NamePart",
      {{"length", part->length}, {"kind", kind}, {"gpu", ValueIf(*part->gpu != '\0', part->gpu)}});
}

Ref Create(Handle<Client>& client, Name& name, Size& size, NameOptions& options) {
  return Lease::Acquire(client, None(), rdmareg_name_create, *client, *name, *size, &options.raw);
}

Ref AddPart(BorrowedLease& draft, Size& size, Uuid& gpu) {
  return Lease::Acquire(draft->client, None(), rdmareg_name_add_part, *draft, *size, *gpu);
}

bool Commit(BorrowedLease& draft, Stream& stream, Event& event, Timeout& timeout) {
  const rdmareg_commit_options options = {sizeof options, *stream, *event, *timeout};
  return Call(rdmareg_name_commit, *draft, &options);
}

Ref Share(Handle<Client>& client, Name& name, Pointer<>& pointer, Length& length,
          NameOptions& options, Ref& owner) {
  return Lease::Acquire(client, owner, rdmareg_name_share, *client, *name, *pointer, *length,
                        &options.raw);
}

Ref Open(Handle<Client>& client, Name& name, Time<"wait">& wait, Flag& writable, Uuid& gpu,
         Optional<Unsigned<uint64_t, "the version">>& version,
         Unsigned<uint32_t, "the part">& part) {
  rdmareg_open_options options = {.size = sizeof options,
                                  .flags = writable.As(RDMAREG_OPEN_WRITABLE),
                                  .gpu = *gpu,
                                  .version = *version,
                                  .part = *part};
  return Lease::Acquire(client, None(), [&](rdmareg_lease** lease) {
    return wait.Spend([&](uint32_t milliseconds) {
      options.wait_ms = wait.zero() ? 0 : milliseconds;
      return rdmareg_name_open(*client, *name, &options, lease);
    });
  });
}

Ref NameOfLease(ReadLease& lease) {
  const rdmareg_name_info* info = nullptr;
  uint32_t part = 0;
  if (!Call(rdmareg_name_of, *lease, &info, &part)) return Raised();
  return Tuple({NameInfoOf(info), part});
}

Ref HoldMemory(ReadLease& lease) {
  auto hold = Handle<MemoryHold>::New();
  if (!hold || !Call(rdmareg_name_hold_memory, *lease, &hold->raw)) return Raised();
  return hold;
}

Ref ListNames(Handle<Client>& client, Name& prefix) {
  Owned<const rdmareg_name_listing, rdmareg_name_listing_free> listing;
  if (!Call(rdmareg_name_list, *client, *prefix, &listing.raw)) return Raised();
  return List(std::span(listing.raw->names, listing.raw->count), NameInfoOf);
}

Ref ResumeEndpoint(Handle<Client>& client, Name& name, EndpointId& id) {
  return Endpoint::Acquire(client, {}, rdmareg_name_resume_endpoint, *client, *name, *id);
}

}  // namespace

bool Name::Load(PyObject* object) {
  if (PyUnicode_Check(object)) return Text::Load(object);
  return Fail(RDMAREG_INVALID, "a name is a str, not a %S", TypeName(object).get());
}

bool NameOptions::Load(PyObject* fields) {
  Access access;
  Time<"ttl"> ttl;
  Flag replace, relaxed;
  if (!Unpack(fields, access, ttl, metadata, replace, gpu, devices, relaxed)) return false;
  raw = {.size = sizeof raw,
         .access = *access,
         .flags = replace.As(RDMAREG_NAME_REPLACE) | relaxed.As(RDMAREG_NAME_RELAXED_ORDERING),
         .gpu = *gpu,
         .metadata = *metadata,
         .metadata_length = metadata.size(),
         .ttl_ms = ttl.milliseconds(),
         .devices = *devices,
         .device_count = devices.size()};
  return true;
}

Ref NameInfoOf(const rdmareg_name_info* info) {
  const char* const state = NameOf(info->state, {{RDMAREG_NAME_WHOLE, "whole"},
                                                 {RDMAREG_NAME_UPDATING, "updating"},
                                                 {RDMAREG_NAME_INCOMPLETE, "incomplete"}});
  const bool idle = info->leases == 0 && info->held == 0;
  return Make("NameInfo",
              {{"name", info->name},
               {"version", info->version},
               {"metadata", BytesOf(info->metadata, info->metadata_length)},
               {"access", Access::Letters(info->access)},
               {"parts", TupleOf(List(std::span(info->parts, info->part_count), PartOf))},
               {"devices", TupleOf(List(std::span(info->devices, info->device_count)))},
               {"endpoints", TupleOf(List(std::span(info->endpoints, info->endpoint_count)))},
               {"leases", info->leases},
               {"ttl", Seconds(info->ttl_ms)},
               {"age", info->age_ms / 1e3},
               {"expires_in", ValueIf(idle, Seconds(info->expires_in_ms))},
               {"stored", info->stored != 0},
               {"instance", info->instance},
               {"state", state}});
}

bool AddNames(PyObject* module) {
  static PyMethodDef functions[] = {
      Bind<Create>("name_create"),
      Bind<AddPart>("name_add_part"),
      Bind<Commit>("name_commit"),
      Bind<Share>("name_share"),
      Bind<Open>("name_open"),
      Bind<NameOfLease>("name_of"),
      Bind<HoldMemory>("name_hold_memory"),
      Bind<ListNames>("name_list"),
      Bind<Forward<rdmareg_name_remove, Handle<Client>, Name>>("name_remove"),
      Bind<Forward<rdmareg_name_keep_endpoint, Handle<Endpoint>, Name>>("name_keep_endpoint"),
      Bind<Forward<rdmareg_name_drop_endpoint, Handle<Client>, Name, EndpointId>>(
          "name_drop_endpoint"),
      Bind<ResumeEndpoint>("name_resume_endpoint"),
      {}};
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
