/* rdmareg: RDMA memory registration through the host's daemon. Link with -lrdmareg. */
#ifndef RDMAREG_H_
#define RDMAREG_H_

#include "rdmareg/core.h"
#include "rdmareg/gpu.h"
#include "rdmareg/names.h"
#include "rdmareg/peers.h"
#include "rdmareg/pull.h"
#include "rdmareg/transfer.h"
#include "rdmareg/update.h"

#endif /* RDMAREG_H_ */
