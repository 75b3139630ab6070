// Finding the daemon's sockets and connecting to them.
#ifndef RDMAREG_CLIENT_WIRE_DIAL_H_
#define RDMAREG_CLIENT_WIRE_DIAL_H_

#include <string>

#include "client/support/deadline.h"
#include "client/support/fork.h"
#include "client/support/status.h"

namespace rdmareg::client {

// `given` unless it is NULL or empty, else $RDMAREG_DIR, else the default; made absolute, so that a
// reconnect finds it after a change of directory.
std::string ChooseDirectory(const char* given);

// The daemon's runtime directory is accepted in place of the socket directory within it.
std::string SocketDirectory(const std::string& chosen);

// Returns a connected, non-blocking socket of `type`.
Result<PrivateFd> Dial(const std::string& directory, const char* name, int type, Deadline deadline);

// How a wait on either socket can fail. Connection, which knows the call, words the timeout.
inline Status DeadlinePassed() { return {Reason::kTimeout, ""}; }
inline Status DaemonClosed() { return {Reason::kUnavailable, "the daemon closed the connection"}; }

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_DIAL_H_
