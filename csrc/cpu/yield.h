// Lets another thread have the core, without the C++ runtime that <thread> may need.
#pragma once

#if defined(_WIN32)
// <windows.h> would also define `near`, `far`, `min` and `max` as macros.
extern "C" __declspec(dllimport) int __stdcall SwitchToThread();
#else
#include <sched.h>
#endif

namespace dk {
namespace {

inline void yield_thread() {
#if defined(_WIN32)
  SwitchToThread();
#else
  sched_yield();
#endif
}

}  // namespace
}  // namespace dk
