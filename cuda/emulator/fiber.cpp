#include "emulator/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <new>

// swapcontext makes a system call, and a kernel switches fibers at every warp instruction. These
// keep only what the calling convention asks a function to preserve.
#ifdef __APPLE__
#define BEGIN_SWITCH ".text\n.p2align 4\n.globl _ringattn_switch_fiber\n_ringattn_switch_fiber:\n"
#else
#define BEGIN_SWITCH                                                        \
  ".text\n.p2align 4\n.globl ringattn_switch_fiber\n"                       \
  ".hidden ringattn_switch_fiber\n.type ringattn_switch_fiber, %function\n" \
  "ringattn_switch_fiber:\n"
#endif

#if defined(__x86_64__)
// Six registers, the address to resume at, and the return address that a new fiber never uses.
constexpr int FRAME_WORDS = 8, RESUME_WORD = 6;
asm(BEGIN_SWITCH R"(
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RESUME_WORD = 1;
asm(BEGIN_SWITCH R"(
  stp x29, x30, [sp, #-160]!
  stp x19, x20, [sp, #16]
  stp x21, x22, [sp, #32]
  stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64]
  stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #16]
  ldp x21, x22, [sp, #32]
  ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64]
  ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  ldp x29, x30, [sp], #160
  ret
)");
#else
#error "The emulator runs on x86-64 and AArch64 only."
#endif

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 128 << 10;

// A stack and its guard are two mappings, and Linux allows a process 65,530 by default.
constexpr size_t MAX_STACKS = 16384;

struct Pool {
  std::mutex mutex;
  std::condition_variable returned;
  std::vector<char*> idle;
  size_t lent = 0;
};

// Never destroyed: other threads may still run kernels while the process exits.
Pool& pool = *new Pool;

char* map_stack(size_t serial) {
  void* start =
      mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start, getpagesize(), PROT_NONE)) throw std::bad_alloc();
  // Tops at one offset would all compete for the same cache sets.
  return static_cast<char*>(start) + STACK_BYTES - serial * 1216 % 32768;
}

}  // namespace

Stacks::Stacks(size_t count) {
  std::unique_lock lock(pool.mutex);
  pool.returned.wait(lock, [&] { return pool.lent + count <= MAX_STACKS; });
  while (pool.idle.size() < count) pool.idle.push_back(map_stack(pool.lent + pool.idle.size()));
  tops_.assign(pool.idle.end() - count, pool.idle.end());
  pool.idle.resize(pool.idle.size() - count);
  pool.lent += count;
}

Stacks::~Stacks() {
  std::lock_guard lock(pool.mutex);
  pool.idle.insert(pool.idle.end(), tops_.begin(), tops_.end());
  pool.lent -= tops_.size();
  pool.returned.notify_all();
}

void* Stacks::new_fiber(size_t index, void (*entry)()) const {
  void** frame = reinterpret_cast<void**>(tops_[index]) - FRAME_WORDS;
  std::fill_n(frame, FRAME_WORDS, nullptr);
  frame[RESUME_WORD] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace emulator
