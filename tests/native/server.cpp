// Loads a CPU library that was built for another platform, and runs the calls that foreign.py
// sends.
//
// A request is two sizes in bytes, a program of one call, and a block that holds the call's
// tensors. The reply is the block.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include "../../csrc/cpu/dispatch.h"

using dk::Index;

template <class Function>
static Function* exported(const char* library, const char* name) {
#if defined(_WIN32)
  void* found = reinterpret_cast<void*>(GetProcAddress(LoadLibraryA(library), name));
#else
  void* handle = dlopen(library, RTLD_NOW);
  void* found = handle ? dlsym(handle, name) : nullptr;
#endif
  if (!found) {
    std::fprintf(stderr, "cannot load %s from %s\n", name, library);
    std::exit(1);
  }
  return reinterpret_cast<Function*>(found);
}

static std::int32_t parallel_for(Index first, Index last, Index, void (*body)(Index, Index, void*),
                                 void* context) {
  std::vector<std::jthread> threads;
  for (Index i = first; i < last; ++i) threads.emplace_back(body, i, i + 1, context);
  return 0;
}

struct alignas(64) Line {
  char bytes[64];
};

// Every floating-point type reads it as NaN.
static std::vector<Line> poisoned(Index bytes) {
  std::vector<Line> lines(bytes / sizeof(Line) + 1);
  std::memset(lines.data(), 0xff, lines.size() * sizeof(Line));
  return lines;
}

static bool receive(void* to, size_t bytes) { return std::fread(to, 1, bytes, stdin) == bytes; }

int main(int, char** arguments) {
#if defined(_WIN32)
  _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
  const char* library = arguments[1];
  exported<void(dk::ParallelFor)>(library, "dk_set_parallel_for")(parallel_for);
  const auto needed = exported<Index(Index, Index, const void*)>(library, "dk_workspace_bytes");
  const auto run = exported<Index(const Index*, Index, const Index*)>(library, "dk_run");
  for (Index sizes[2]; receive(sizes, sizeof sizes);) {
    std::vector<Index> program(sizes[0] / sizeof(Index));
    std::vector<Line> block = poisoned(sizes[1]);
    if (!receive(program.data(), sizes[0]) || !receive(block.data(), sizes[1])) return 2;
    Index* host = &program[4];  // see csrc/cpu/program.h
    const Index bytes = needed(program[0], program[1], host);
    std::vector<Line> workspace = poisoned(bytes);
    host[0] = reinterpret_cast<Index>(workspace.data()), host[1] = bytes;
    const Index start = reinterpret_cast<Index>(block.data());
    if (run(program.data(), 1, &start)) return 3;
    std::fwrite(block.data(), 1, sizes[1], stdout);
    std::fflush(stdout);
  }
}
