#include "client/python/binding/remote.h"

#include <strings.h>

#include <cstring>

#include "client/python/binding/lease.h"

namespace rdmareg::python {
namespace {

template <What kWhat>
using Field = Unsigned<uint32_t, kWhat, RDMAREG_INVALID>;

Ref GidOf(Text<"the IP address">& ip) {
  auto address = Sized<rdmareg_address>();
  if (!Check(rdmareg_address_set_ip(&address, *ip))) return Raised();
  return BytesOf(address.gid, sizeof address.gid);
}

Ref SerializeAddress(Address& address) {
  return SerializeWith(rdmareg_address_serialize, *address);
}

Ref ParseAddress(Bytes<"an address">& bytes) {
  auto address = Sized<rdmareg_address>();
  if (!Check(rdmareg_address_parse(*bytes, bytes.size(), &address))) return Raised();
  return Address::FieldsOf(address);
}

Ref MakeRemote(auto function, auto... arguments) {
  auto remote = Handle<Remote>::New();
  if (!remote || !Call(function, arguments..., &remote->raw)) return Raised();
  return remote;
}

Ref FromLease(ReadLease& lease, DeviceName& device) {
  return MakeRemote(rdmareg_remote_from_lease, *lease, *device);
}

struct Segment {
  bool Load(PyObject* fields) { return Unpack(fields, address, length, rkey); }

  Unsigned<uint64_t, "address"> address;
  Unsigned<uint64_t, "length"> length;
  Unsigned<uint32_t, "rkey"> rkey;
};

Ref FromSegments(Each<Segment>& parts, Access& access) {
  std::vector<rdmareg_segment> segments;
  for (const Segment& part : parts) {
    segments.push_back({.address = *part.address, .length = *part.length, .rkey = *part.rkey});
  }
  return MakeRemote(rdmareg_remote_from_segments, segments.data(), segments.size(), *access);
}

Ref ParseRemote(Bytes<"a remote descriptor">& bytes) {
  return MakeRemote(rdmareg_remote_parse, *bytes, bytes.size());
}

Ref SerializeRemote(Handle<Remote>& remote) { return Serialize(*remote); }

Ref RemoteInfo(Handle<Remote>& remote) {
  auto info = Sized<rdmareg_remote_info>();
  if (!Check(rdmareg_remote_get_info(*remote, &info))) return Raised();
  return Tuple({info.length, Access::Letters(info.access), info.epoch, PathName(info.path)});
}

Ref RemoteSegments(Handle<Remote>& remote) {
  auto info = Sized<rdmareg_remote_info>();
  if (!Check(rdmareg_remote_get_info(*remote, &info))) return Raised();
  return List(std::span(info.segments, info.segment_count), SegmentOf);
}

}  // namespace

bool Transport::Load(PyObject* object) {
  Text<"the transport"> name;
  if (PyUnicode_Check(object) && !name.Load(object)) return false;
  const auto is = [&](const char* known) { return *name && strcasecmp(*name, known) == 0; };
  value_ = is("uc") ? RDMAREG_UC : RDMAREG_RC;
  return is("rc") || is("uc") ||
         Fail(RDMAREG_INVALID, "the transport is %R; use 'rc' or 'uc'", object);
}

bool Address::Load(PyObject* fields) {
  Bytes<"the GID"> gid;
  Field<"qp_number"> qp_number;
  Field<"psn"> psn;
  Field<"mtu"> mtu;
  Field<"lid"> lid;
  Transport transport;
  Field<"read_depth"> read_depth;
  Unsigned<uint64_t, "the epoch", RDMAREG_INVALID> epoch;
  if (!Unpack(fields, gid, qp_number, psn, mtu, lid, transport, read_depth, epoch)) return false;
  if (gid.size() != sizeof raw_.gid) return Fail(RDMAREG_INVALID, "a GID has 16 bytes");
  raw_ = {.size = sizeof raw_,
          .qp_number = *qp_number,
          .psn = *psn,
          .mtu = *mtu,
          .lid = *lid,
          .transport = *transport,
          .read_depth = *read_depth,
          .epoch = *epoch};
  std::memcpy(raw_.gid, *gid, sizeof raw_.gid);
  return true;
}

Ref Address::FieldsOf(const rdmareg_address& address) {
  if (address.transport != RDMAREG_RC && address.transport != RDMAREG_UC) {
    return Fail(RDMAREG_VERSION, "the address has transport %u; upgrade rdmareg",
                address.transport);
  }
  return Tuple({BytesOf(address.gid, sizeof address.gid), address.qp_number, address.psn,
                address.mtu, address.lid, address.transport == RDMAREG_RC ? "rc" : "uc",
                address.read_depth, address.epoch});
}

Ref Serialize(const rdmareg_remote* remote) {
  return SerializeWith(rdmareg_remote_serialize, remote);
}

bool AddRemotes(PyObject* module) {
  static PyMethodDef functions[] = {Bind<GidOf>("gid_of"),
                                    Bind<SerializeAddress>("address_serialize"),
                                    Bind<ParseAddress>("address_parse"),
                                    Bind<FromLease>("remote_from_lease"),
                                    Bind<FromSegments>("remote_from_segments"),
                                    Bind<ParseRemote>("remote_parse"),
                                    Bind<SerializeRemote>("remote_serialize"),
                                    Bind<RemoteInfo>("remote_info"),
                                    Bind<RemoteSegments>("remote_segments"),
                                    {}};
  return Handle<Remote>::Define() && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
