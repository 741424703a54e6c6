// A driver that sees an H100 and a B200, runs nothing, and shows each launch to the function in `on_launch`.
//
// A card's primary context is PRIMARY plus its index. A stream from GREEN up lies in the green context of that
// number, which has 16 SMs of the first card. Any other stream lies in the current context.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { success = 0, invalid_value = 1, invalid_context = 201, PRIMARY = 100, GREEN = 1000 };

int (*on_launch)(const void* config, void* function, void** arguments);
int is_capturing;
int asked_without_context;  // compute-sanitizer reports each such call as an error
static __thread uintptr_t contexts[8];
static __thread int depth;
#define CURRENT contexts[depth]

static int no_context(void) { return ++asked_without_context, invalid_context; }

int cuInit(unsigned flags) { return success; }
int cuDriverGetVersion(int* version) { return *version = 13000, success; }
int cuGetErrorString(int status, const char** text) { return *text = "the stand-in refuses", success; }

int cuDeviceGetCount(int* count) { return *count = 2, success; }
int cuDeviceGet(int* device, int index) { return *device = index, success; }
int cuDeviceGetName(char* name, int size, int device) { return strcpy(name, device ? "B200" : "H100"), success; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { sm_count = 16, major = 75, minor = 76, shared_per_sm = 81, shared_per_block = 97, reserved_shared = 111 };
  const int values[] = {[sm_count] = 132,           [major] = 9 + device,           [minor] = 0,
                        [shared_per_sm] = 228 << 10, [shared_per_block] = 227 << 10, [reserved_shared] = 1 << 10};
  const int is_known = attribute == minor || (attribute <= reserved_shared && values[attribute]);
  return *value = is_known ? values[attribute] : 1 << 20, success;
}

int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) { return *context = PRIMARY + device, success; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = CURRENT, success; }
int cuCtxPushCurrent_v2(uintptr_t context) { return contexts[++depth] = context, success; }
int cuCtxPopCurrent_v2(uintptr_t* context) { return *context = contexts[depth--], success; }
int cuCtxGetId(uintptr_t context, uint64_t* id) { return *id = context, success; }
int cuCtxGetDevice(int* device) { return *device = CURRENT == PRIMARY + 1, CURRENT ? success : no_context(); }
int cuCtxGetDevResource(uintptr_t context, char* resource, int kind) {
  const int sm_count = context >= GREEN ? 16 : 132, at_sm_count = 96;
  return memcpy(resource + at_sm_count, &sm_count, sizeof sm_count), success;
}

int cuStreamGetCtx(uintptr_t stream, uintptr_t* context) {
  return (*context = stream >= GREEN && stream < 2 * GREEN ? stream : CURRENT) ? success : no_context();
}
int cuStreamCreate(uintptr_t* stream, unsigned flags) { return *stream = 3, success; }
int cuStreamIsCapturing(void* stream, int* status) { return *status = is_capturing, success; }
int cuStreamGetCaptureInfo_v2(void* stream, int* status, uint64_t* id, void* graph, void* nodes, size_t* count) {
  return *status = is_capturing, *id = 1, *count = 0, success;
}

int cuOccupancyMaxActiveClusters(int* count, void* function, const unsigned* grid) {
  return *count = (CURRENT >= GREEN ? 16 : 128) / grid[0], success;
}

int cuTensorMapReplaceAddress(uint64_t* map, uint64_t address) {
  if (!CURRENT) return invalid_context;
  if ((uintptr_t)map % 64 || address % 16) return invalid_value;
  return map[0] = address, map[1] = ~0ull, success;  // with the bit that Blackwell must not be given
}

int cuTensorMapEncodeTiled(uint64_t* map, int type, unsigned rank, uint64_t address, const uint64_t* extents,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  memset(map, 0, 128);
  map[2] = type | rank << 8 | swizzle << 16 | promotion << 24;
  memcpy(map + 3, extents, rank * sizeof *extents);
  memcpy(map + 8, strides, (rank - 1) * sizeof *strides);
  memcpy(map + 12, box, rank * sizeof *box);
  return map[0] = address, CURRENT ? success : invalid_context;
}

int cuLaunchKernelEx(const void* config, void* function, void** arguments, void** extra) {
  if (!CURRENT) return invalid_context;
  return on_launch ? on_launch(config, function, arguments) : success;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long flags, void* status) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW);
  char second[128];
  snprintf(second, sizeof second, "%s_v2", name);
  *function = dlsym(self, second) ?: dlsym(self, name);
  return success;
}
