// The part of libcuda that Triton calls. A launch does nothing, unless `on_launch` is set.
#define _GNU_SOURCE
#include <elf.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int shared_bytes, load_microseconds;
// Returns a CUDA error code, and may leave its text in `fault`.
int (*on_launch)(void* configuration, void* function, void** arguments);
const char* fault = "";

enum { kMostThreadsPerBlock = 0, kRegisters = 4 };

typedef struct {
  int registers;
} Module;

int cuLaunchKernelEx(void* configuration, void* function, void** arguments, void** extra) {
  return on_launch ? on_launch(configuration, function, arguments) : 0;
}

// A cubin's register count follows this attribute's header, and the number of its symbol.
int cuModuleLoadData(Module** module, const Elf64_Ehdr* cubin) {
  const char* attribute = memmem(cubin, cubin->e_shoff, "\x04\x2f\x08\x00", 4);
  usleep(load_microseconds);
  *module = malloc(sizeof(Module));
  memcpy(&(*module)->registers, attribute + 8, sizeof(int));
  return 0;
}

int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  *function = module;
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute, Module* function) {
  *value = attribute == kMostThreadsPerBlock ? 1024
           : attribute == kRegisters         ? function->registers
                                             : 0;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = shared_bytes;
  return 0;
}

int cuPointerGetAttribute(intptr_t* on_device, int attribute, intptr_t pointer) {
  *on_device = pointer;
  return 0;
}

int cuCtxGetCurrent(intptr_t* context) {
  *context = 1;
  return 0;
}

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuGetErrorString(int code, const char** text) {
  *text = fault;
  return 0;
}

int cuCtxGetDevice() { return 0; }
int cuCtxGetLimit() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuCtxSetLimit() { return 0; }
int cuDeviceGet() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuFuncSetCacheConfig() { return 0; }
int cuModuleUnload() { return 0; }
int cuOccupancyMaxActiveClusters() { return 0; }
