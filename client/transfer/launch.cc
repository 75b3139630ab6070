#include <utility>

#include "client/transfer/endpoint.h"

namespace rdmareg::client {

Status Launch(Endpoint& endpoint, Plan plan, Deadline deadline) {
  return endpoint.Submit(std::move(plan), deadline);
}

}  // namespace rdmareg::client
