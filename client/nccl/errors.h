// Failures as values, and NCCL's log, through which they reach the user.
#ifndef RDMAREG_CLIENT_NCCL_ERRORS_H_
#define RDMAREG_CLIENT_NCCL_ERRORS_H_

#include <string>

#include "client/nccl/nccl_net.h"
#include "rdmareg/result.hpp"

#define RETURN_IF_FAILED(expression) \
  if (Status result_ = (expression); !result_.ok()) return result_

namespace rdmareg::nccl {

Status Error(rdmareg_reason reason, const char* format, ...) __attribute__((format(printf, 2, 3)));
// What errno says of a failed attempt to do `action`.
Status SystemError(rdmareg_reason reason, int error, const std::string& action);
// Puts `context` before a failure's message.
Status WithContext(const Status& status, const std::string& context);

void SetLogger(Logger logger);
void Inform(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Logs a failure as a warning, which ncclGetLastError then returns, and gives NCCL's code for it.
NcclResult Report(const Status& status);

}  // namespace rdmareg::nccl

#endif  // RDMAREG_CLIENT_NCCL_ERRORS_H_
