// The secret that peers share, and the encryption of one connection, both made of libsodium's
// parts.
//
// Each side sends a hello with a fresh X25519 key. The keys of the two directions are a hash of
// that exchange, keyed with the secret, so only a side that knows the secret can seal or open a
// message. Nothing in a hello depends on the secret.
#ifndef RDMAREG_CLIENT_PEER_CIPHER_H_
#define RDMAREG_CLIENT_PEER_CIPHER_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "client/support/status.h"

namespace rdmareg::client::peer {

using Key = std::array<unsigned char, 32>;

struct Secret {
  // Without `given`, it reads the file that RDMAREG_SECRET_FILE names, if that is set. White space
  // at either end, and a byte order mark, are not part of a secret.
  static Result<Secret> Load(std::optional<std::string_view> given);

  bool present = false;
  Key key{};
};

// A number that is never 0. Call it only once a Secret has been loaded.
uint64_t RandomId();

enum class Role { kDialler, kListener };

class Cipher {
 public:
  static constexpr size_t kHelloBytes = 44;
  static constexpr size_t kTagBytes = 16;

  Cipher(Role role, const Secret& secret);
  Cipher(const Cipher&) = delete;
  Cipher& operator=(const Cipher&) = delete;
  ~Cipher();

  const std::string& hello() const { return hello_; }
  // Whether these first bytes from the other side can be the start of a hello.
  static bool MayBeHello(std::string_view start);
  // Takes the other side's hello. The two methods below work from then on.
  Status Agree(std::string_view theirs);

  // Appends the message, which grows by kTagBytes.
  void Seal(std::string_view message, std::string& out);
  // Decrypts in place. It fails unless this is the next message that the other side sealed.
  std::optional<std::string_view> Open(std::span<char> sealed);

 private:
  struct Direction {
    std::array<unsigned char, 12> NextNonce();

    Key key{};
    uint64_t messages = 0;
  };

  const Role role_;
  Key secret_;
  Key public_key_{};
  Key private_key_{};
  std::string hello_;
  Direction in_;
  Direction out_;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_CIPHER_H_
