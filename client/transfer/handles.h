// The objects behind the C handles. A forked child never enters or frees what they hold.
#ifndef RDMAREG_CLIENT_TRANSFER_HANDLES_H_
#define RDMAREG_CLIENT_TRANSFER_HANDLES_H_

#include <memory>

#include "client/support/fork.h"
#include "client/transfer/endpoint.h"

struct rdmareg_queue {
  std::shared_ptr<rdmareg::client::Queue> object;
  rdmareg::client::ForkStamp stamp;
};

struct rdmareg_endpoint {
  std::shared_ptr<rdmareg::client::Endpoint> object;
  rdmareg::client::ForkStamp stamp;
};

#endif  // RDMAREG_CLIENT_TRANSFER_HANDLES_H_
