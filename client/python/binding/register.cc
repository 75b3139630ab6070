// Registration and its options.
#include "client/python/binding/lease.h"

namespace rdmareg::python {
namespace {

constexpr std::pair<char, uint32_t> kAccessLetters[] = {{'r', RDMAREG_ACCESS_REMOTE_READ},
                                                        {'w', RDMAREG_ACCESS_REMOTE_WRITE},
                                                        {'a', RDMAREG_ACCESS_REMOTE_ATOMIC}};

constexpr std::pair<std::string_view, uint32_t> kFlags[] = {
    {"exclusive", RDMAREG_EXCLUSIVE},
    {"relaxed", RDMAREG_RELAXED_ORDERING},
    {"keep", RDMAREG_KEEP},
    {"require_direct", RDMAREG_REQUIRE_DIRECT},
    {"force_staging", RDMAREG_FORCE_STAGING},
    {"allow_staging", RDMAREG_ALLOW_STAGING}};

using Options = Handle<RegisterOptions>;
using Descriptor = Unsigned<int, "the descriptor", RDMAREG_DESCRIPTOR>;

bool LoadOption(const Options& options, std::string_view name, PyObject* value) {
  if (name == "devices") return options->devices.Load(value);
  if (name == "label") return options->label.Load(value);
  rdmareg_register_options& raw = options->raw;
  Optional<Flag> wanted;
  if (!wanted.Load(value)) return false;
  if (name == "exact") {
    if (wanted.given) raw.flags |= *wanted ? RDMAREG_EXACT : RDMAREG_INEXACT;
    return true;
  }
  if (name == "local_write") {
    if (wanted.given) raw.flags &= ~RDMAREG_LOCAL_WRITE_IF_POSSIBLE;
    raw.access |= wanted.value.As(RDMAREG_ACCESS_LOCAL_WRITE);
    return true;
  }
  for (const auto& [known, flag] : kFlags) {
    if (name != known) continue;
    raw.flags |= wanted.value.As(flag);
    return true;
  }
  PyErr_Format(PyExc_TypeError, "registration has no option '%s'", name.data());
  return false;
}

Ref MakeOptions(Access& access, Ref& keywords) {
  Options options = Options::New();
  if (!options) return Raised();
  rdmareg_register_options& raw = options->raw;
  raw = {.size = sizeof raw, .access = *access, .flags = RDMAREG_LOCAL_WRITE_IF_POSSIBLE};
  const auto load = [&](auto name, auto value) { return LoadOption(options, name, value); };
  if (!ForKeywords(keywords, load)) return Raised();
  raw.devices = *options->devices;
  raw.device_count = options->devices.size();
  raw.label = *options->label;
  return options;
}

Ref ForReadOnlyMemory(Options& original) {
  if ((original->raw.access & ~RDMAREG_ACCESS_REMOTE_READ) != 0) {
    return Fail(RDMAREG_DENIED, "the object is read-only; register it without write access");
  }
  Options options = Options::New();
  if (!options) return Raised();
  // The copies share the strings, which are Python's.
  options->devices = original->devices;
  options->label = original->label;
  options->raw = original->raw;
  options->raw.devices = *options->devices;
  options->raw.flags &= ~RDMAREG_LOCAL_WRITE_IF_POSSIBLE;
  return options;
}

template <auto kFunction>
Ref ByPointer(Handle<Client>& client, Pointer<>& pointer, Length& length, Options& options,
              Ref& owner) {
  return Lease::Acquire(client, owner, kFunction, *client, *pointer, *length, &options->raw);
}

Ref ByDescriptor(Handle<Client>& client, Descriptor& fd, Offset& offset, Length& length,
                 Options& options) {
  return Lease::Acquire(client, None(), rdmareg_register_fd, *client, *fd, *offset, *length,
                        &options->raw);
}

Ref Allocate(Handle<Client>& client, Length& length, Options& options) {
  return Lease::Acquire(client, None(), rdmareg_allocate, *client, *length, &options->raw);
}

struct Item {
  bool Load(PyObject* tuple) { return Unpack(tuple, pointer, fd, offset, length, options, owner); }

  Pointer<> pointer;
  Optional<Descriptor> fd;
  Offset offset;
  Length length;
  Options options;
  Ref owner;
};

// Gives a lease or an Error for each item.
Ref RegisterBatch(Handle<Client>& client, Each<Item>& asked) {
  std::vector<rdmareg_item> items;
  std::vector<Handle<Lease>> leases;
  for (const Item& item : asked) {
    if (!leases.emplace_back(Lease::Empty(client, item.owner))) return Raised();
    items.push_back({.size = sizeof(rdmareg_item),
                     .pointer = *item.pointer,
                     .offset = *item.offset,
                     .length = *item.length,
                     .options = &item.options->raw,
                     .fd = item.fd.given ? *item.fd : -1});
  }
  Try(rdmareg_register_batch, *client, items.data(), items.size());
  // Making an Error runs Python code, which may start another batch and so end these messages.
  std::vector<std::string> messages;
  for (size_t i = 0; i < items.size(); ++i) {
    messages.emplace_back(items[i].reason != RDMAREG_OK ? items[i].message : "");
    leases[i]->raw = items[i].lease;
    if (items[i].lease != nullptr) leases[i]->Filled();
  }
  if (PyErr_Occurred()) return Raised();
  return List(items, [&](const rdmareg_item& item) {
    const size_t i = &item - items.data();
    return item.lease != nullptr ? Ref(leases[i]) : ErrorOf(item.reason, messages[i].c_str());
  });
}

}  // namespace

bool Access::Load(PyObject* object) {
  if (object == Py_None) return true;
  bool valid = PyUnicode_Check(object);
  for (Py_ssize_t i = 0; valid && i < PyUnicode_GetLength(object); ++i) {
    uint32_t found = 0;
    for (const auto& [letter, bit] : kAccessLetters) {
      if (PyUnicode_ReadChar(object, i) == static_cast<Py_UCS4>(letter)) found = bit;
    }
    bits_ |= found;
    valid = found != 0;
  }
  return valid ||
         Fail(RDMAREG_INVALID,
              "access is %R; use any of the letters r (read), w (write), a (atomic)", object);
}

Ref Access::Letters(uint32_t bits) {
  std::string letters;
  for (const auto& [letter, bit] : kAccessLetters) {
    if ((bits & bit) != 0) letters += letter;
  }
  return Value(letters.c_str());
}

bool Devices::Load(PyObject* object) {
  Flag any;
  if (!any.Load(object)) return false;
  if (!*any) return true;
  const Ref names = PyUnicode_Check(object) ? Tuple({Ref::Share(object)}) : Ref::Share(object);
  if (!names || !names_.Load(names.get())) return false;
  for (const DeviceName& name : names_) {
    if (*name == nullptr) return Fail(RDMAREG_INVALID, "a device's name is None");
    pointers_.push_back(*name);
  }
  return true;
}

bool RegisterOptions::remote_write() const {
  return (raw.access & (RDMAREG_ACCESS_REMOTE_WRITE | RDMAREG_ACCESS_REMOTE_ATOMIC)) != 0;
}

bool RegisterOptions::may_stage_for_peers() const {
  return (raw.access & ~RDMAREG_ACCESS_LOCAL_WRITE) != 0 &&
         (raw.flags & (RDMAREG_ALLOW_STAGING | RDMAREG_FORCE_STAGING)) != 0;
}

bool AddRegistration(PyObject* module) {
  static PyGetSetDef attributes[] = {
      Options::Attribute<&RegisterOptions::remote_write>("remote_write"),
      Options::Attribute<&RegisterOptions::may_stage_for_peers>("may_stage_for_peers"),
      {}};
  static PyMethodDef functions[] = {Bind<MakeOptions>("register_options"),
                                    Bind<ForReadOnlyMemory>("for_read_only_memory"),
                                    Bind<ByPointer<rdmareg_register>>("register"),
                                    Bind<ByPointer<rdmareg_lookup>>("lookup"),
                                    Bind<ByDescriptor>("register_fd"),
                                    Bind<Allocate>("allocate"),
                                    Bind<RegisterBatch>("register_batch"),
                                    {}};
  return Options::Define(attributes) && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
