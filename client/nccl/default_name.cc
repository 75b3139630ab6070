// A library of its own, whose name is that of NCCL's default plugin. The plugin carries it within
// itself, loads it and fills in these tables: see KeepLoadable in plugin.cc.
#include "client/nccl/nccl_net.h"

extern "C" {
// NOLINTBEGIN(readability-identifier-naming): NCCL looks for these names.
rdmareg::nccl::NetV8 ncclNetPlugin_v8;
rdmareg::nccl::NetV10 ncclNetPlugin_v10;
// NOLINTEND(readability-identifier-naming)
}
