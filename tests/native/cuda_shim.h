// As much of CUDA as the kernels use, on the CPU. Each thread is a fibre, and one thread block runs at a time.
// A warp runs as far ahead of the others as barriers allow, so that a missing barrier gives a wrong result.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index { unsigned x; };
inline Index threadIdx, blockIdx;

namespace shim {

constexpr unsigned kMostThreads = 1024, kStackBytes = 64 << 10;

enum class Stop { nowhere, warp, block, end };

struct Fibre {
  void* place[5];
  bool started;
  Stop stop;
  int line;  // where it stopped
  unsigned offered, lanes, answer;
};

inline Fibre fibres[kMostThreads];
inline void* scheduler[5];
inline void (*kernel)(void*, void*, void*);
inline void* const* arguments;

// swapcontext makes system calls, so it only starts a fibre.
#define SHIM_SWITCH __attribute__((noinline, noipa, no_sanitize("address", "undefined")))

SHIM_SWITCH inline void jump(void** to) { __builtin_longjmp(to, 1); }

SHIM_SWITCH inline void change(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

inline unsigned meet(Stop stop, int line, unsigned offered = 0, unsigned lanes = 0) {
  Fibre& self = fibres[threadIdx.x];
  self.stop = stop, self.line = line, self.offered = offered, self.lanes = lanes;
  change(self.place, scheduler);
  return self.answer;
}

inline void live() {
  for (;; meet(Stop::end, 0)) kernel(arguments[0], arguments[1], arguments[2]);
}

SHIM_SWITCH inline void start() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, live, 0);
  setcontext(&context);
}

SHIM_SWITCH inline void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibres[thread].started) jump(fibres[thread].place);
  fibres[thread].started = true;
  start();
}

inline void require_together(const Fibre* group, unsigned count) {
  for (unsigned i = 1; i < count; ++i)
    if (group[i].stop != group[0].stop || group[i].line != group[0].line) {
      fprintf(stderr, "threads diverged: they wait at lines %d and %d\n", group[0].line, group[i].line);
      abort();
    }
}

inline void run_warp(unsigned first, unsigned order) {
  Fibre* warp = fibres + first;
  do {
    for (unsigned lane = 0; lane < 32; ++lane) resume(first + (lane ^ (order & 31)));
    require_together(warp, 32);
    for (unsigned lane = 0; lane < 32; ++lane) warp[lane].answer = warp[lane ^ warp[lane].lanes].offered;
  } while (warp->stop == Stop::warp);
}

inline void run_block(unsigned threads, unsigned order) {
  do {
    for (unsigned first = 0; first < threads; first += 32) run_warp(first ^ (order & ~31u), order);
    require_together(fibres, threads);
    unsigned any = 0;
    for (unsigned i = 0; i < threads; ++i) any |= fibres[i].offered;
    for (unsigned i = 0; i < threads; ++i) fibres[i].answer = any;
  } while (fibres->stop == Stop::block);
}

template <class T>
T shuffle(T value, unsigned lanes, int line) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  bits = meet(Stop::warp, line, bits, lanes);
  memcpy(&value, &bits, 4);
  return value;
}

}  // namespace shim

#define __syncthreads() shim::meet(shim::Stop::block, __LINE__)
#define __syncthreads_or(flag) shim::meet(shim::Stop::block, __LINE__, bool(flag))
#define __syncwarp() shim::meet(shim::Stop::warp, __LINE__)
#define __shfl_xor_sync(mask, value, lanes) shim::shuffle(value, lanes, __LINE__)

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline void atomicAdd(float* to, float value) { *to += value; }

// Every kernel takes at most three pointers. Thread blocks take turns at running their threads backwards.
extern "C" void shim_launch(void (*kernel)(void*, void*, void*), unsigned blocks, unsigned threads, void* const* arguments) {
  static bool backwards;
  shim::kernel = kernel, shim::arguments = arguments;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) shim::run_block(threads, (backwards ^= true) ? threads - 1 : 0);
}
