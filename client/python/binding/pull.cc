// Manifests and pulls.
#include "client/python/binding/endpoint.h"
#include "client/python/binding/names.h"
#include "client/python/binding/peers.h"
#include "client/python/binding/remote.h"

namespace rdmareg::python {
namespace {

using OwnedManifest = Owned<const rdmareg_manifest, rdmareg_manifest_free>;
using Version = Unsigned<uint64_t, "the version">;

// A manifest crosses as a tuple of the fields of rdmareg.Manifest. From C, its remote descriptors
// are serialized.
Ref FieldsOf(const rdmareg_manifest& manifest) {
  return Tuple({manifest.name, manifest.version, manifest.epoch,
                BytesOf(manifest.metadata, manifest.metadata_length),
                List(std::span(manifest.parts, manifest.part_count), Serialize),
                List(std::span(manifest.gpus, manifest.part_count)), Serialize(manifest.stamp)});
}

class Manifest {
 public:
  bool Load(PyObject* fields) {
    Version version;
    Unsigned<uint64_t, "the epoch"> epoch;
    if (!Unpack(fields, name_, version, epoch, metadata_, parts_, stamp_)) return false;
    for (const Part& part : parts_) {
      remotes_.push_back(*part.remote);
      gpus_.push_back(*part.gpu);
    }
    raw_ = {sizeof raw_,      *name_,          *version,     *epoch,        *metadata_,
            metadata_.size(), remotes_.data(), gpus_.data(), parts_.size(), *stamp_};
    return true;
  }
  const rdmareg_manifest* operator*() const { return &raw_; }

 private:
  struct Part {
    bool Load(PyObject* fields) { return Unpack(fields, remote, gpu); }

    Handle<Remote> remote;
    Uuid gpu;
  };

  rdmareg_manifest raw_ = {};
  Name name_;
  Bytes<"the metadata"> metadata_;
  Each<Part> parts_;
  Handle<Remote> stamp_;
  std::vector<const rdmareg_remote*> remotes_;
  std::vector<const char*> gpus_;
};

Ref Export(Handle<Client>& client, Name& name, DeviceName& device) {
  OwnedManifest made;
  if (!Call(rdmareg_name_manifest, *client, *name, *device, &made.raw)) return Raised();
  return FieldsOf(*made.raw);
}

Ref Parse(Bytes<"a manifest">& bytes) {
  OwnedManifest parsed;
  if (!Call(rdmareg_manifest_parse, *bytes, bytes.size(), &parsed.raw)) return Raised();
  return FieldsOf(*parsed.raw);
}

Ref SerializeManifest(Manifest& manifest) {
  return SerializeWith(rdmareg_manifest_serialize, *manifest);
}

class PullOptions {
 public:
  bool Load(PyObject* fields) {
    Flag own_metadata, in_place, to_host;
    Version instance, seen;
    Unsigned<uint64_t, "chunk_bytes"> chunk_bytes;
    Timeout timeout;
    if (!Unpack(fields, name_, copy_, own_metadata, in_place, to_host, instance, tensors_,
                progress_, chunk_bytes, seen, wait_, timeout)) {
      return false;
    }
    if (!*own_metadata) copy_.raw.metadata = nullptr;
    for (const auto& pattern : tensors_) patterns_.push_back(*pattern);
    raw_ = {.size = sizeof raw_,
            .name = *name_,
            .copy = &copy_.raw,
            .instance = *instance,
            .tensors = patterns_.data(),
            .tensor_count = patterns_.size(),
            .progress = Report,
            .context = this,
            .chunk_bytes = *chunk_bytes,
            .seen = *seen,
            .wait_ms = wait_.zero() ? 0 : *wait_,
            .timeout_ms = *timeout,
            .flags = in_place.As(RDMAREG_PULL_IN_PLACE) | to_host.As(RDMAREG_PULL_TO_HOST)};
    return true;
  }

  // `function` takes `arguments`, then the options and the place for the lease.
  Ref Pull(const Handle<Client>& client, auto function, auto... arguments) {
    Handle<Lease> lease = Lease::Empty(client, None());
    if (!lease) return Raised();
    rdmareg_reason reason = RDMAREG_OK;
    {
      Interruptible scope;
      scope_ = &scope;
      reason = function(arguments..., &raw_, &lease->raw);
      scope_ = nullptr;
    }
    if (!lease->Acquired(reason)) return Raised();
    return lease;
  }

 private:
  // It also lets Ctrl-C end a pull whose chunks are too quick for any wait to notice.
  static int Report(uint64_t done, uint64_t total, void* context) {
    const auto& self = *static_cast<PullOptions*>(context);
    return !self.scope_->RunPython([&] {
      const Ref arguments = Tuple({done, total});
      return arguments && Ref::Steal(PyObject_CallObject(self.progress_.get(), arguments.get())) &&
             PyErr_CheckSignals() == 0;
    });
  }

  rdmareg_pull_options raw_ = {};
  Optional<Name> name_;
  NameOptions copy_;
  Each<Text<"a tensor's key">> tensors_;
  std::vector<const char*> patterns_;
  Ref progress_;
  Time<"wait"> wait_;
  Interruptible* scope_ = nullptr;
};

Ref PullByEndpoint(Handle<Client>& client, Handle<Endpoint>& endpoint, Manifest& manifest,
                   PullOptions& options) {
  return options.Pull(client, rdmareg_pull, *endpoint, *manifest);
}

Ref PullFromPeer(Handle<Client>& client, Handle<Peer>& peer, Name& name, PullOptions& options) {
  return options.Pull(client, rdmareg_peer_pull, *peer, *name);
}

}  // namespace

bool AddPulls(PyObject* module) {
  static PyMethodDef functions[] = {
      Bind<Export>("name_manifest"),
      Bind<Parse>("manifest_parse"),
      Bind<SerializeManifest>("manifest_serialize"),
      Bind<PullByEndpoint>("pull"),
      Bind<PullFromPeer>("peer_pull"),
      Bind<Forward<rdmareg_server_offer_names, Handle<Server>, Text<"the pattern">>>(
          "server_offer_names"),
      {}};
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace rdmareg::python
