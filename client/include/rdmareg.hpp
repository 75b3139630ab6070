// rdmareg for C++17 and later: owners over the C ABI, header only. Link with -lrdmareg.
#ifndef RDMAREG_HPP_
#define RDMAREG_HPP_

#include "rdmareg.h"
#include "rdmareg/client.hpp"
#include "rdmareg/gpu.hpp"
#include "rdmareg/lease.hpp"
#include "rdmareg/names.hpp"
#include "rdmareg/peer.hpp"
#include "rdmareg/peers.hpp"
#include "rdmareg/pull.hpp"
#include "rdmareg/result.hpp"
#include "rdmareg/transfer.hpp"

#endif  // RDMAREG_HPP_
