// The wire between the soft queue pairs of one process.
#ifndef RDMAREG_DAEMON_DEVICE_SOFT_FABRIC_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_FABRIC_H_

#include <cstdint>
#include <memory>
#include <set>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace rdmareg {

// A request is carried out by the thread that posts it, or by the one that removes what it waits
// for. The fabric's own thread starts when a request first has to wait, and only ends such waits.
class Fabric {
 public:
  // One lock for every queue pair, since a request changes two. Regions do not need it.
  static absl::Mutex mu;

  class Node {
   public:
    // Carries out what requests it can, and fails one whose time is up.
    virtual void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) = 0;

   protected:
    ~Node() = default;
  };

  // The same one for as long as anybody holds it.
  static std::shared_ptr<Fabric> Get() ABSL_LOCKS_EXCLUDED(mu);
  ~Fabric() ABSL_LOCKS_EXCLUDED(mu);

  // Returns a queue pair number.
  uint32_t Attach(Node* node) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu);
  void Detach(uint32_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) { nodes_.erase(number); }
  Node* Find(uint32_t number) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu);

  void AdvanceAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu);
  // Returns false if there is no thread to do it.
  bool AdvanceAt(absl::Time time, Node* node) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu);
  void Cancel(absl::Time time, Node* node) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    timers_.erase({time, node});
  }

 private:
  Fabric();

  void RunTimers() ABSL_LOCKS_EXCLUDED(mu);

  absl::flat_hash_map<uint32_t, Node*> nodes_ ABSL_GUARDED_BY(mu);
  uint32_t last_number_ ABSL_GUARDED_BY(mu);
  std::set<std::pair<absl::Time, Node*>> timers_ ABSL_GUARDED_BY(mu);
  bool stopping_ ABSL_GUARDED_BY(mu) = false;
  absl::CondVar changed_;
  std::thread timer_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_FABRIC_H_
