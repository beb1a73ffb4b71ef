// Stacks, and switching between them.
#pragma once

#include <cstddef>
#include <vector>

namespace emulator {

// Saves the caller in `*from`, and resumes `to`.
extern "C" void ringattn_switch_fiber(void** from, void* to);

// Stacks with guard pages, borrowed from a pool that the whole process shares.
class Stacks {
 public:
  // Waits while other launches hold too many. Throws if the system has no more.
  explicit Stacks(size_t count);
  Stacks(const Stacks&) = delete;
  ~Stacks();

  // A fiber on stack `index` that begins with `entry`, which must not return.
  void* new_fiber(size_t index, void (*entry)()) const;

 private:
  std::vector<char*> tops_;
};

}  // namespace emulator
