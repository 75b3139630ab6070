// One TCP connection between peers: the handshake, heartbeats, and sealed messages, each of which a
// payload of plain bytes may follow. Nothing here blocks, and it is not thread-safe.
//
// The TCP rail shares this connection with the control messages. It therefore proves the secret
// with no second handshake, and cannot outlive the session that would account for its bytes.
#ifndef RDMAREG_CLIENT_PEER_STREAM_H_
#define RDMAREG_CLIENT_PEER_STREAM_H_

#include <sys/uio.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "client/peer/cipher.h"
#include "client/peer/poller.h"

namespace rdmareg::client::peer {

// A peer that is silent for this long is dead. A handshake has as long in all.
inline constexpr std::chrono::seconds kMaxSilence{4};

// Memory that a stream sends from or receives into.
struct Payload {
  std::vector<iovec> parts;     // None is empty.
  std::shared_ptr<void> owner;  // Of memory that was allocated for this payload.
};

class Stream {
 public:
  // What a stream delivers to. A failure that these return ends the round, and Serve returns it.
  class Receiver {
   public:
    // The first one is the proof that the other side knows the secret.
    virtual Status OnMessage(std::string_view message) = 0;
    // All that Expect or Skip asked for has come.
    virtual Status OnPayload() = 0;

   protected:
    ~Receiver() = default;
  };

  // A dialler's `first` message follows its handshake. `ready` runs when Serve has work.
  static Result<std::unique_ptr<Stream>> Open(PrivateFd socket, Role role, const Secret& secret,
                                              std::string first, Poller& poller,
                                              std::function<void()> ready);

  // Reads and writes what the socket allows, but only so much that others get their turn. After a
  // failure the stream is of no more use.
  Status Serve(Receiver& receiver);
  // Call it often. It sends heartbeats, and fails when it has had none.
  Status Tick(Deadline now);

  // These two queue, once the stream is established. The payload's memory must last until it has
  // been sent, or CopyUnsent has been called.
  void Send(std::string_view message, Payload payload = {});
  // Starts to send. The next Serve reports a failure.
  void Flush();
  void CopyUnsent();

  // For OnMessage: a payload follows, which is to be stored or dropped.
  void Expect(Payload payload);
  void Skip(uint64_t bytes) { skip_ = bytes; }
  // Drops the rest of the payload that is arriving.
  void SkipRest();

  bool greeted() const { return agreed_; }
  bool established() const { return established_; }
  // Counts of bytes since the start.
  uint64_t queued() const { return queued_; }
  uint64_t sent() const { return sent_; }

 private:
  struct Chunk {
    std::string bytes;  // Whole frames. The payload follows the last of them.
    size_t sent = 0;
    Payload payload;
    size_t next = 0;  // The first of its parts that has not been sent in full.
  };

  Stream(PrivateFd socket, Role role, const Secret& secret, std::string first);

  std::string_view buffered() const { return {input_.data() + start_, end_ - start_}; }
  bool congested() const;
  std::string& Tail();
  void Queue(std::string_view bytes);
  void Sent(size_t bytes, Deadline when);
  Status CheckNotHeldUp() const;

  // These return whether they got anywhere without more bytes from the socket.
  Result<bool> TakeHello();
  Result<bool> TakeMessage(Receiver& receiver);
  Result<bool> TakePayload(Receiver& receiver);
  // Returns whether the socket had any.
  Result<bool> Read();
  Status Refuse();

  const PrivateFd socket_;
  std::unique_ptr<Poller::Watch> watch_;
  const Role role_;
  Cipher cipher_;
  const std::string first_;
  bool agreed_ = false;
  bool established_ = false;
  bool serving_ = false;
  bool paused_ = false;  // It has stopped reading until the other side reads.
  Status failure_;       // Of a write.
  Deadline heard_at_ = Clock::now();
  Deadline spoke_at_ = heard_at_;

  std::deque<Chunk> output_;
  uint64_t queued_ = 0;
  uint64_t sent_ = 0;

  std::vector<char> input_;
  size_t start_ = 0;
  size_t end_ = 0;
  bool in_payload_ = false;
  Payload payload_;
  size_t next_ = 0;  // As in Chunk.
  uint64_t skip_ = 0;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_STREAM_H_
