// The instruction sets that kernels are compiled for, and whether this CPU and OS can run each.
#pragma once

#include <string>

namespace kc {

struct Target {
  const char* name;
  const char* variant;
  const char* features;  // as torch.cpu.get_capabilities() names them, separated by spaces
  bool runnable;
};
Target find_target(const std::string& name);

}  // namespace kc
