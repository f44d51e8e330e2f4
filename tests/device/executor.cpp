// Executes the PTX of each launch that reaches the stand-in driver: a program at a time, and each
// of its warps from one barrier to the next. An instruction that it does not know is a fault.
#include "arithmetic.h"
#include "bulk_copies.h"
#include "products.h"
#include "transfers.h"

namespace {

Action control(const Statement& s) {
  if (s.parts[0] == "ret") return [](Warp& warp) { warp.state = Warp::kDone; };
  if (s.is("bar.sync")) return [](Warp& warp) { warp.state = Warp::kAtBarrier; };
  if (s.parts[0] != "bra") return [](Warp&) {};  // a warp's lanes run in step, and launches in turn
  return [target = s.target](Warp& warp) {
    if (~warp.active) fail("unsupported: a branch that only some lanes take");
    warp.next = target;
  };
}

Action action_of(const Statement& s) {
  const std::string& name = s.parts[0];
  for (const char* prefix : {"ret", "bra", "bar.sync", "bar.warp", "fence", "griddepcontrol"})
    if (s.is(prefix)) return control(s);
  for (const char* prefix : {"cp.async.bulk", "tensormap", "mbarrier", "elect"})
    if (s.is(prefix)) return bulk_copy(s);
  if (name == "cp") return asynchronous_copy(s);
  if (name == "st" || (name == "ld" && !s.has("param"))) return load_or_store(s);
  if (name == "ldmatrix" || name == "stmatrix") return matrix_transfer(s);
  if (name == "atom") return atomic(s);
  if (name == "shfl") return shuffle(s);
  if (name == "mma") return mma(s);
  if (name == "wgmma") return wgmma(s);
  return arithmetic(s);
}

// The start of the driver's CUlaunchConfig.
struct Launch {
  u32 grid[3], block[3], shared_bytes;
};

class Kernel {
 public:
  explicit Kernel(const std::string& text) : ptx_(text) {
    for (const Statement& s : ptx_.statements) {
      actions_.push_back(action_of(s));
      if (!actions_.back()) fail("unsupported: ", s.opcode, " (PTX line ", s.line, ")");
    }
  }

  void run(const Launch& launch, void** arguments, std::vector<Extent> extents) {
    std::map<int, u64> constants = ptx_.constants;
    for (const auto& [bytes, slot] : ptx_.parameters)
      std::memcpy(&constants[slot], *arguments++, bytes);
    // Triton appends its own scratch memory, and then a profiler's.
    if (const u64 scratch = constants[ptx_.parameters.end()[-2].slot])
      extents.push_back({scratch, scratch + scratch_bytes * launch.grid[0] * launch.grid[1]});

    const size_t count = launch.block[0] / kLanes, slots = ptx_.slots.size();
    static std::vector<Register> registers;
    registers.resize(std::max(registers.size(), count * slots));
    for (size_t w = 0; w < count; ++w)
      for (const auto& [slot, value] : constants) registers[w * slots + slot].fill(value);
    Program program{SharedMemory(launch.shared_bytes), GlobalMemory(std::move(extents))};
    for (u32 index = 0; index < launch.grid[0] * launch.grid[1] * launch.grid[2]; ++index) {
      program.shared.reset();
      program.global.start_program();
      std::vector<Warp> warps;
      for (size_t w = 0; w < count; ++w)
        identify(warps.emplace_back(program, int(w), &registers[w * slots]), launch, index);
      run_program(warps);
    }
  }

  u64 scratch_bytes = 0;

 private:
  void identify(Warp& warp, const Launch& launch, u32 program) const {
    const auto set = [&](const std::string& name, u64 first, u64 step = 0) {
      if (const auto found = ptx_.slots.find(name); found != ptx_.slots.end())
        for (int l = 0; l < kLanes; ++l) warp[found->second][l] = first + step * l;
    };
    set("%tid.x", warp.index * kLanes, 1);
    set("%laneid", 0, 1);
    for (int axis = 0; axis < 3; program /= launch.grid[axis++]) {
      set(std::string("%ctaid.") + "xyz"[axis], program % launch.grid[axis]);
      set(std::string("%nctaid.") + "xyz"[axis], launch.grid[axis]);
    }
  }

  void run_program(std::vector<Warp>& warps) const {
    const auto in = [&](Warp::State state) {
      return std::ranges::count(warps, state, &Warp::state);
    };
    for (int idle_turns = 0; in(Warp::kDone) < std::ssize(warps);) {
      for (Warp& warp : warps) run_warp(warp);
      if (in(Warp::kSpinning)) {
        if (++idle_turns > 1000) fail("deadlock: a warp waits for a copy that never comes");
        continue;
      }
      idle_turns = 0;
      warps[0].program.shared.barrier();
      warps[0].program.global.barrier();
      for (Warp& warp : warps)
        if (warp.state == Warp::kAtBarrier) warp.state = Warp::kRunning;
    }
  }

  void run_warp(Warp& warp) const {
    if (warp.state == Warp::kSpinning) warp.state = Warp::kRunning;
    while (warp.state == Warp::kRunning) {
      const int at = warp.next++;
      const Statement& s = ptx_.statements[at];
      u32 active = s.guard < 0 ? ~0u : 0;
      for (int l = 0; s.guard >= 0 && l < kLanes; ++l)
        active |= u32((warp[s.guard][l] & 1) ^ s.negated) << l;
      try {
        if ((warp.active = active)) actions_[at](warp);
      } catch (const std::runtime_error& error) {
        fail(error.what(), " (", s.opcode, " on PTX line ", s.line, ")");
      }
    }
  }

  Ptx ptx_;
  std::vector<Action> actions_;
};

}  // namespace

// Returns null, or the fault. `binary` numbers the PTX, which is read once.
extern "C" const char* execute(u64 binary, const char* ptx, u64 scratch_bytes, const Launch* launch,
                               void** arguments, const Extent* extents, u64 count) {
  static std::map<u64, Kernel> kernels;
  static std::string fault;
  try {
    Kernel& kernel = kernels.try_emplace(binary, ptx).first->second;
    kernel.scratch_bytes = scratch_bytes;
    kernel.run(*launch, arguments, {extents, extents + count});
    return nullptr;
  } catch (const std::exception& error) {
    return (fault = error.what()).c_str();
  }
}
