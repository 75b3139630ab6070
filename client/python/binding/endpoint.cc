#include "client/python/binding/endpoint.h"

#include "client/python/binding/lease.h"
#include "client/python/binding/pages.h"

namespace rdmareg::python {
namespace {

using Options = rdmareg_endpoint_options;

constexpr struct {
  std::string_view name;
  uint32_t Options::*field;
  uint32_t given;
} kSettings[] = {{"port", &Options::port},
                 {"mtu", &Options::mtu},
                 {"hop_limit", &Options::hop_limit},
                 {"ack_timeout_us", &Options::ack_timeout_us},
                 {"rnr_delay_us", &Options::rnr_delay_us},
                 {"send_entries", &Options::send_entries},
                 {"receive_entries", &Options::receive_entries},
                 {"gid_index", &Options::gid_index, RDMAREG_GIVEN_GID_INDEX},
                 {"pkey", &Options::pkey, RDMAREG_GIVEN_PKEY},
                 {"psn", &Options::psn, RDMAREG_GIVEN_PSN},
                 {"traffic_class", &Options::traffic_class, RDMAREG_GIVEN_TRAFFIC_CLASS},
                 {"service_level", &Options::service_level, RDMAREG_GIVEN_SERVICE_LEVEL},
                 {"retries", &Options::retries, RDMAREG_GIVEN_RETRIES},
                 {"rnr_retries", &Options::rnr_retries, RDMAREG_GIVEN_RNR_RETRIES}};

bool LoadSetting(Options& options, const char* name, PyObject* value) {
  for (const auto& setting : kSettings) {
    if (setting.name != name) continue;
    if (value == Py_None) return true;
    uint64_t number = 0;
    if (!LoadUnsigned(value, name, 32, RDMAREG_INVALID, number)) return false;
    options.*setting.field = number;
    options.given |= setting.given;
    return true;
  }
  PyErr_Format(PyExc_TypeError, "endpoint() has no setting '%s'", name);
  return false;
}

Ref Create(Handle<Client>& client, DeviceName& device, Optional<BorrowedLease>& near,
           Transport& transport, Optional<Handle<Queue>>& queue, Ref& settings) {
  Options options = {.size = sizeof options,
                     .device = *device,
                     .near = *near,
                     .queue = *queue,
                     .transport = *transport};
  Text<"subnet"> subnet;
  Text<"label"> label;
  const auto load = [&](std::string_view name, PyObject* value) {
    if (name == "subnet") return subnet.Load(value);
    return name == "label" ? label.Load(value) : LoadSetting(options, name.data(), value);
  };
  if (!ForKeywords(settings, load)) return Raised();
  options.subnet = *subnet;
  options.label = *label;
  return Endpoint::Acquire(client, queue.value, rdmareg_endpoint_create, *client, &options);
}

Ref AddressOf(Handle<Endpoint>& endpoint) {
  auto address = Sized<rdmareg_address>();
  if (!Call(rdmareg_endpoint_address, *endpoint, &address)) return Raised();
  return Address::FieldsOf(address);
}

Ref Query(Handle<Endpoint>& endpoint) {
  auto info = Sized<rdmareg_endpoint_info>();
  if (!Call(rdmareg_endpoint_query, *endpoint, &info)) return Raised();
  const char* const state = NameOf(info.state, {{RDMAREG_ENDPOINT_UNCONNECTED, "unconnected"},
                                                {RDMAREG_ENDPOINT_CONNECTED, "connected"},
                                                {RDMAREG_ENDPOINT_FAILED, "failed"}});
  return Make("EndpointInfo", {{"state", state},
                               {"failure", ErrorOf(info.failure_reason, info.failure)},
                               {"port", info.port},
                               {"gid_index", info.gid_index},
                               {"path_mtu", info.path_mtu},
                               {"max_gather", info.max_gather},
                               {"max_message", info.max_message},
                               {"send_entries", info.send_entries},
                               {"receive_entries", info.receive_entries}});
}

// Operations

using Opcode = Unsigned<uint32_t, "the opcode">;
using Tag = Unsigned<uint64_t, "the tag">;

// What every kind of operation takes.
struct PostOptions {
  bool Load(PyObject* fields) {
    return Unpack(fields, tag, signalled, solicited, fence, wait, lazy, timeout, stream, event,
                  arrival);
  }

  Tag tag;
  Flag signalled, solicited, fence, wait, lazy;
  Timeout timeout;
  Stream stream;
  Event event;
  Ref arrival;
};

// `asked` is an rdmareg_operation or an rdmareg_transfer.
Ref Launch(const Handle<Endpoint>& endpoint, const Handle<Record>& record,
           const PostOptions& options, auto post, auto& asked) {
  const bool receives = asked.opcode == RDMAREG_OP_RECEIVE;
  record->tag = *options.tag;
  record->opcode = asked.opcode;
  record->arrival = options.arrival;
  record->signalled = receives || *options.signalled;
  if (!endpoint->queue->Add(record)) return Raised();
  if (record->signalled && !receives) record->earlier.swap(endpoint->unsignalled);
  asked.tag = record->number;
  asked.flags = (record->signalled ? 0 : RDMAREG_POST_UNSIGNALLED) |
                options.solicited.As(RDMAREG_POST_SOLICITED) |
                options.fence.As(RDMAREG_POST_FENCE) | options.wait.As(RDMAREG_POST_WAIT) |
                options.lazy.As(RDMAREG_POST_LAZY);
  asked.timeout_ms = *options.timeout;
  asked.stream = *options.stream;
  asked.event = *options.event;

  // If this succeeds although a signal handler raised, the completion still goes to the queue.
  const rdmareg_reason reason = Try(post, *endpoint, &asked);
  std::vector<Handle<Record>>& unsignalled = endpoint->unsignalled;
  if (reason != RDMAREG_OK) {
    endpoint->queue->Forget(record);
    unsignalled.insert(unsignalled.begin(), record->earlier.begin(), record->earlier.end());
  } else if (!record->signalled) {
    // A program may wait for each of these instead of posting a signalled one.
    while (!unsignalled.empty() && unsignalled.back()->ended()) unsignalled.pop_back();
    unsignalled.push_back(record);
  }
  return Check(reason) ? Ref(record) : Raised();
}

struct Slice {
  bool Load(PyObject* fields) { return Unpack(fields, lease, offset, length); }

  BorrowedLease lease;
  Offset offset;
  Length length;
};

// Unless `free_slices` is None, this is the receive of a notice.
Ref Post(Handle<Endpoint>& endpoint, PostOptions& options, Each<Slice>& local, Opcode& opcode,
         Optional<Handle<Remote>>& remote, Unsigned<uint64_t, "the remote offset">& offset,
         Unsigned<uint32_t, "the immediate">& immediate, Unsigned<uint64_t, "the operand">& operand,
         Unsigned<uint64_t, "the new value">& swap, Ref& free_slices) {
  const auto record = Handle<Record>::New();
  if (!record) return Raised();
  record->local = local.source;
  std::vector<rdmareg_slice> slices;
  for (const Slice& slice : local) slices.push_back({*slice.lease, *slice.offset, *slice.length});
  if (free_slices.get() != Py_None) {
    auto info = Sized<rdmareg_lease_info>();
    if (!Call(rdmareg_lease_get_info, slices[0].lease, &info)) return Raised();
    record->notice_memory = static_cast<char*>(info.pointer) + slices[0].offset;
    record->free_slices = free_slices;
  }
  rdmareg_operation operation = {.size = sizeof operation,
                                 .opcode = *opcode,
                                 .local = slices.data(),
                                 .local_count = slices.size(),
                                 .remote = *remote,
                                 .remote_offset = *offset,
                                 .operand = *operand,
                                 .swap = *swap,
                                 .immediate = *immediate};
  return Launch(endpoint, record, options, rdmareg_post, operation);
}

Ref PostPages(Handle<Endpoint>& endpoint, PostOptions& options, Each<Pages>& lists, Opcode& opcode,
              Optional<Bytes<"a notice">>& notice) {
  const auto record = Handle<Record>::New();
  if (!record) return Raised();
  record->local = lists.source;
  const std::vector<rdmareg_pages> pages = Pages::ForC(lists);
  rdmareg_transfer transfer = {.size = sizeof transfer,
                               .opcode = *opcode,
                               .lists = pages.data(),
                               .list_count = pages.size(),
                               .notice = *notice,
                               .notice_length = notice.value.size()};
  return Launch(endpoint, record, options, rdmareg_post_transfer, transfer);
}

Ref Await(Handle<Endpoint>& endpoint, Handle<Record>& record, Timeout& timeout) {
  return endpoint->queue->Await(*endpoint, endpoint->id, record, timeout);
}

bool Cancel(Handle<Endpoint>& endpoint, Handle<Record>& record) {
  return Call(rdmareg_cancel, *endpoint, record->number);
}

bool CancelTag(Handle<Endpoint>& endpoint, Tag& tag) {
  std::vector<Handle<Record>> tagged;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(endpoint->queue->pending.get(), &at, nullptr, &value);) {
    if (auto record = Handle<Record>::Of(value); record->tag == *tag) tagged.push_back(record);
  }
  return std::all_of(tagged.begin(), tagged.end(),
                     [&](auto& one) { return Cancel(endpoint, one); });
}

}  // namespace

Endpoint::~Endpoint() {
  const WithoutGil scope;
  rdmareg_endpoint_close(raw);
}

void Endpoint::Traverse(const Visitor& visit) const {
  visit(queue);
  for (const Ref& record : unsignalled) visit(record);
}

bool Endpoint::Filled() {
  auto info = Sized<rdmareg_endpoint_info>();
  if (*queue == nullptr && !Call(rdmareg_endpoint_queue, raw, &queue->raw)) return false;
  if (!Call(rdmareg_endpoint_query, raw, &info)) return false;
  id = info.id;
  device = info.device;
  return true;
}

bool AddEndpoints(PyObject* module) {
  using Type = Handle<Endpoint>;
  static PyGetSetDef attributes[] = {Type::Attribute<&Endpoint::queue>("queue"),
                                     Type::Attribute<&Endpoint::id>("id"),
                                     Type::Attribute<&Endpoint::device>("device"),
                                     {}};
  static PyMethodDef functions[] = {
      Bind<Create>("endpoint_create"),
      Bind<Forward<rdmareg_endpoint_shut_down, Type>>("endpoint_shut_down"),
      Bind<Forward<rdmareg_endpoint_connect, Type, Address>>("endpoint_connect"),
      Bind<Forward<rdmareg_endpoint_reset, Type>>("endpoint_reset"),
      Bind<AddressOf>("endpoint_address"),
      Bind<Query>("endpoint_query"),
      Bind<Post>("post"),
      Bind<PostPages>("post_pages"),
      Bind<Await>("wait"),
      Bind<Cancel>("cancel"),
      Bind<CancelTag>("cancel_tag"),
      {}};
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, long>>{
           {"WRITE", RDMAREG_OP_WRITE},
           {"WRITE_IMMEDIATE", RDMAREG_OP_WRITE_IMMEDIATE},
           {"READ", RDMAREG_OP_READ},
           {"SEND", RDMAREG_OP_SEND},
           {"SEND_IMMEDIATE", RDMAREG_OP_SEND_IMMEDIATE},
           {"RECEIVE", RDMAREG_OP_RECEIVE},
           {"COMPARE_SWAP", RDMAREG_OP_COMPARE_SWAP},
           {"FETCH_ADD", RDMAREG_OP_FETCH_ADD},
           {"MAX_NOTICE", RDMAREG_MAX_NOTICE}}) {
    if (PyModule_AddIntConstant(module, name, value) != 0) return false;
  }
  return Type::Define(attributes) && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
