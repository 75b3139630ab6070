#include "daemon/ctl/command.h"

namespace rdmareg::ctl {
namespace {

void AddAll(Command root) {
  AddStatus(root);
  AddListings(root);
  AddNames(root);
  AddTop(root);
  AddExplain(root);
  AddActions(root);
  AddPolicy(root);
  AddDoctor(root);
  AddTopo(root);
  AddSelftest(root);
}

}  // namespace
}  // namespace rdmareg::ctl

int main(int argc, char** argv) {
  return rdmareg::ctl::RunCommandLine(argc, argv, rdmareg::ctl::AddAll);
}
