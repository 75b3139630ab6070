#include "client/peer/cipher.h"

#include <sodium.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/printable.h"

namespace rdmareg::client::peer {
namespace {

static_assert(sizeof(Key) == crypto_kx_PUBLICKEYBYTES && sizeof(Key) == crypto_kx_SECRETKEYBYTES &&
              sizeof(Key) == crypto_kx_SESSIONKEYBYTES &&
              sizeof(Key) == crypto_aead_chacha20poly1305_IETF_KEYBYTES &&
              Cipher::kTagBytes == crypto_aead_chacha20poly1305_IETF_ABYTES);

constexpr std::string_view kMagic = "rdmapeer";
// A hello has its side's newest version, and both sides speak the older of the two.
constexpr uint32_t kVersion = 1;
static_assert(Cipher::kHelloBytes == kMagic.size() + sizeof kVersion + sizeof(Key));

constexpr size_t kMaxSecretFile = 64 << 10;

const unsigned char* Bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string_view Text(const Key& key) {
  return {reinterpret_cast<const char*>(key.data()), key.size()};
}

Result<std::string> ReadSecretFile(const char* path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path, "re"), std::fclose);
  std::string text(kMaxSecretFile + 1, '\0');
  if (file != nullptr) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (file == nullptr || std::ferror(file.get()) != 0) {
    const int error = errno;
    return Fail(error == EACCES ? Reason::kDenied : Reason::kInvalid,
                "cannot read %s, which RDMAREG_SECRET_FILE names: %s", Printable(path).c_str(),
                ErrnoText(error).c_str());
  }
  if (text.size() <= kMaxSecretFile) return text;
  return Fail(Reason::kInvalid, "%s, which RDMAREG_SECRET_FILE names, is too large for a secret",
              Printable(path).c_str());
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kSpace = " \t\r\n";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  text = text.substr(0, text.find_last_not_of(kSpace) + 1);
  return text.empty() ? text : text.substr(text.find_first_not_of(kSpace));
}

}  // namespace

Result<Secret> Secret::Load(std::optional<std::string_view> given) {
  if (sodium_init() < 0) return Fail(Reason::kInternal, "libsodium cannot start");
  std::string from_file;
  const char* const path = secure_getenv("RDMAREG_SECRET_FILE");
  if (!given && path != nullptr && *path != '\0') {
    RDMAREG_ASSIGN(from_file, ReadSecretFile(path));
    given = from_file;
  }
  const std::string_view text = Trim(given.value_or(""));
  if (given && text.empty()) {
    return Fail(Reason::kInvalid, "the secret is empty; make one with `openssl rand -hex 32`");
  }
  Secret secret{.present = given.has_value()};
  crypto_generichash(secret.key.data(), secret.key.size(), Bytes(text), text.size(), nullptr, 0);
  return secret;
}

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) randombytes_buf(&id, sizeof id);
  return id;
}

Cipher::Cipher(Role role, const Secret& secret) : role_(role), secret_(secret.key), hello_(kMagic) {
  crypto_kx_keypair(public_key_.data(), private_key_.data());
  hello_.append(reinterpret_cast<const char*>(&kVersion), sizeof kVersion);
  hello_ += Text(public_key_);
}

Cipher::~Cipher() {
  for (Key* key : {&secret_, &private_key_, &in_.key, &out_.key}) {
    sodium_memzero(key->data(), key->size());
  }
}

bool Cipher::MayBeHello(std::string_view start) {
  return kMagic.starts_with(start.substr(0, kMagic.size()));
}

Status Cipher::Agree(std::string_view theirs) {
  uint32_t version = 0;
  std::memcpy(&version, &theirs[kMagic.size()], sizeof version);
  if (version == 0) {
    return Fail(Reason::kVersion, "the other side speaks version 0 of the peer protocol");
  }
  const bool dials = role_ == Role::kDialler;
  const auto exchange = dials ? crypto_kx_client_session_keys : crypto_kx_server_session_keys;
  if (exchange(in_.key.data(), out_.key.data(), public_key_.data(), private_key_.data(),
               Bytes(theirs.substr(kHelloBytes - sizeof(Key)))) != 0) {
    return Fail(Reason::kProtocol, "the other side sent a bad public key");
  }
  // With both hellos in the hash, nobody in between can lower the version.
  const std::string hellos = dials ? hello_ + std::string(theirs) : std::string(theirs) + hello_;
  for (Key* key : {&in_.key, &out_.key}) {
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, secret_.data(), secret_.size(), key->size());
    crypto_generichash_update(&hash, key->data(), key->size());
    crypto_generichash_update(&hash, Bytes(hellos), hellos.size());
    crypto_generichash_final(&hash, key->data(), key->size());
  }
  return {};
}

void Cipher::Seal(std::string_view message, std::string& out) {
  const size_t start = out.size();
  out.resize(start + message.size() + kTagBytes);
  crypto_aead_chacha20poly1305_ietf_encrypt(reinterpret_cast<unsigned char*>(&out[start]), nullptr,
                                            Bytes(message), message.size(), nullptr, 0, nullptr,
                                            out_.NextNonce().data(), out_.key.data());
}

std::optional<std::string_view> Cipher::Open(std::span<char> sealed) {
  auto* const bytes = reinterpret_cast<unsigned char*>(sealed.data());
  if (crypto_aead_chacha20poly1305_ietf_decrypt(bytes, nullptr, nullptr, bytes, sealed.size(),
                                                nullptr, 0, in_.NextNonce().data(),
                                                in_.key.data()) != 0) {
    return std::nullopt;
  }
  return std::string_view(sealed.data(), sealed.size() - kTagBytes);
}

std::array<unsigned char, 12> Cipher::Direction::NextNonce() {
  std::array<unsigned char, crypto_aead_chacha20poly1305_IETF_NPUBBYTES> nonce{};
  std::memcpy(nonce.data(), &messages, sizeof messages);
  ++messages;
  return nonce;
}

}  // namespace rdmareg::client::peer
