// Clients.
#ifndef RDMAREG_CLIENT_PYTHON_BINDING_CLIENT_H_
#define RDMAREG_CLIENT_PYTHON_BINDING_CLIENT_H_

#include "client/python/binding/arguments.h"
// Python's header must come before any other.
#include <atomic>
#include <string>

namespace rdmareg::python {

// The handle is valid for this object's whole life, so `close` cannot take it from another thread.
struct Client {
  static constexpr char kName[] = "rdmareg._native.Client";
  ~Client();

  // Those that are connected, or have been.
  static std::vector<Handle<Client>> All();
  // Whether the interpreter has begun to exit, and has closed them all.
  static inline std::atomic<bool> exiting = false;

  struct Event {
    uint32_t kind;
    uint32_t port;
    uint64_t id;
    std::string device;
    std::string message;
  };

  rdmareg_client* raw = nullptr;
  uint32_t timeout_ms = 0;
  std::vector<Event> events;  // Taken from the library, but not yet given to the program.
};

}  // namespace rdmareg::python

#endif  // RDMAREG_CLIENT_PYTHON_BINDING_CLIENT_H_
