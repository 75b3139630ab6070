// The objects behind the handles of transfer.h. A forked child never enters or frees a queue or an
// endpoint.
#ifndef RDMAREG_CLIENT_ABI_TRANSFER_H_
#define RDMAREG_CLIENT_ABI_TRANSFER_H_

#include <memory>

#include "client/support/fork.h"
#include "client/transfer/transfers.h"

struct rdmareg_queue {
  std::shared_ptr<rdmareg::client::Queue> object;
  rdmareg::client::ForkStamp stamp;
};

struct rdmareg_endpoint {
  std::shared_ptr<rdmareg::client::Endpoint> object;
  rdmareg::client::ForkStamp stamp;
};

struct rdmareg_remote : rdmareg::client::Remote {
  using Remote::Remote;
};

#endif  // RDMAREG_CLIENT_ABI_TRANSFER_H_
