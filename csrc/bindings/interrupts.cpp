// Ctrl-C as another thread sees it while the main thread, which alone runs Python's handlers, is blocked in native code.
#include <signal.h>

#include <atomic>

#include "bindings.h"

namespace psrt {
namespace {

struct sigaction pythons_action;
std::atomic<unsigned> interrupts{0};

void count_interrupt(int number) {
  ++interrupts;
  pythons_action.sa_handler(number);
}

// How many have come since the first call. Python's own handler must be in force, and goes on working.
unsigned interrupts_so_far() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler != count_interrupt && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN && !(action.sa_flags & SA_SIGINFO)) {
    // A handler that another library has put in front of this one would be called in a circle.
    if (pythons_action.sa_handler && pythons_action.sa_handler != action.sa_handler) return interrupts;
    pythons_action = action;
    action.sa_handler = count_interrupt;
    sigaction(SIGINT, &action, nullptr);
  }
  return interrupts;
}

}  // namespace

void bind_interrupts(nb::module_& module) { module.def("interrupts_so_far", &interrupts_so_far); }

}  // namespace psrt
