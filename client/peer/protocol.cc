#include "client/peer/protocol.h"

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstring>
#include <utility>

#include "base/printable.h"

namespace rdmareg::client::peer {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMaxMessageText = 1024;

// Walks the fields of a message. `Io` moves the numbers, strings, vectors and statuses.
template <typename Io>
class Walker {
 public:
  void operator()(auto&... fields) { (Walk(fields), ...); }

 private:
  Io& io() { return static_cast<Io&>(*this); }

  void Walk(rdmareg_range& range) { (*this)(range.offset, range.length); }
  void Walk(rdmareg_address& address) {
    for (uint8_t& byte : address.gid) Walk(byte);
    (*this)(address.qp_number, address.psn, address.mtu, address.lid, address.read_depth,
            address.epoch);
  }
  template <typename Field>
  void Walk(Field& field) {
    if constexpr (requires { field.Fields(io()); }) {
      field.Fields(io());
    } else {
      io().Move(field);
    }
  }
};

class Writer : public Walker<Writer> {
 public:
  void Move(std::unsigned_integral auto number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void Move(std::string_view text) {
    Move(static_cast<uint32_t>(text.size()));
    bytes += text;
  }
  void Move(const Status& status) {
    Move(static_cast<uint32_t>(status.reason()));
    Move(std::string_view(status.message()).substr(0, kMaxMessageText));
  }
  template <typename T>
  void Move(std::vector<T>& items) {
    Move(static_cast<uint32_t>(items.size()));
    for (T& item : items) (*this)(item);
  }

  std::string bytes;
};

// Past the end of its bytes it reads zeros, and remembers that it did.
class Reader : public Walker<Reader> {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool ok() const { return ok_; }

  template <std::unsigned_integral Number>
  void Move(Number& number) {
    number = 0;
    std::ranges::copy(Take(sizeof number), reinterpret_cast<char*>(&number));
  }
  void Move(bool& flag) { flag = Next<uint8_t>() != 0; }
  void Move(std::string& text) { text = Take(Next<uint32_t>()); }
  void Move(Status& status) {
    const auto reason = static_cast<Reason>(Next<uint32_t>());
    status = {reason, Printable(Take(Next<uint32_t>()).substr(0, kMaxMessageText))};
  }
  // The count is not believed: the vector grows only as its items are read.
  template <typename T>
  void Move(std::vector<T>& items) {
    for (auto left = Next<uint32_t>(); left > 0 && ok_; --left) (*this)(items.emplace_back());
  }

  template <typename Number>
  Number Next() {
    Number number;
    Move(number);
    return number;
  }

 private:
  std::string_view Take(size_t count) {
    ok_ &= count <= rest_.size();
    return ok_ ? std::exchange(rest_, rest_.substr(count)).substr(0, count) : std::string_view();
  }

  std::string_view rest_;
  bool ok_ = true;
};

template <typename Message>
std::string EncodeAny(const Message& message) {
  Writer writer;
  writer.Move(static_cast<uint8_t>(message.index()));
  // `Fields` serves both directions, and a Writer changes nothing.
  std::visit(writer, const_cast<Message&>(message));
  return std::move(writer.bytes);
}

template <typename Message, size_t kIndex = 0>
Result<Message> DecodeAs(uint8_t index, Reader& reader) {
  if constexpr (kIndex == std::variant_size_v<Message>) {
    return Violation("sent a message of an unknown kind");
  } else {
    if (index != kIndex) return DecodeAs<Message, kIndex + 1>(index, reader);
    std::variant_alternative_t<kIndex, Message> message;
    reader(message);
    if (!reader.ok()) return Violation("sent a message that is cut short");
    return Message(std::move(message));
  }
}

template <typename Message>
Result<Message> DecodeAny(std::string_view bytes) {
  Reader reader(bytes);
  return DecodeAs<Message>(reader.Next<uint8_t>(), reader);
}

}  // namespace

std::string Encode(const Request& request) { return EncodeAny(request); }
std::string Encode(const Reply& reply) { return EncodeAny(reply); }
Result<Request> DecodeRequest(std::string_view bytes) { return DecodeAny<Request>(bytes); }
Result<Reply> DecodeReply(std::string_view bytes) { return DecodeAny<Reply>(bytes); }

Status Violation(const char* what) {
  return Fail(Reason::kProtocol, "the other side %s; check that it runs rdmareg", what);
}

}  // namespace rdmareg::client::peer
