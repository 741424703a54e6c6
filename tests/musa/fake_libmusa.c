// A MUSA driver and a muBLAS with no card behind them. They check their arguments, and keep memory on the host.
// A launch or a product is handed to a function of the test's.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
       INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500 };
enum Kind { FREE, MEMORY, MODULE, FUNCTION, STREAM, EVENT, BLAS };
enum { MOST_OBJECTS = 4096, MEMORY_BYTES = 1 << 30, SHARED_BYTES = 72 << 10 };

typedef struct {
  enum Kind kind;
  char* data;
  size_t size;
  double time;
} Object;

// For the test to set and read.
int fake_major = 2, fake_minor = 2, fake_most_threads = 1024, fake_launches;
void* fake_last_stream;
int (*fake_launch)(const char* image, const unsigned* shape, void* argument);
int (*fake_gemm)(const int* sizes, float alpha, const void* a, const void* b, void* c);
Object fake_objects[MOST_OBJECTS];

static int started, context;
static __thread int depth;

#define NEED(holds, status) if (!(holds)) return status
#define IN_CONTEXT NEED(started, NOT_INITIALIZED); NEED(depth > 0, INVALID_CONTEXT)
#define IS(object, wanted) ((object) >= fake_objects && (object) < fake_objects + MOST_OBJECTS && (object)->kind == wanted)
#define ON(stream) IN_CONTEXT; NEED(!(stream) || IS(stream, STREAM), INVALID_HANDLE)

static int make(Object** made, enum Kind kind, char* data, size_t size) {
  for (Object* object = fake_objects; object < fake_objects + MOST_OBJECTS; ++object) {
    if (__sync_bool_compare_and_swap(&object->kind, FREE, kind)) {
      object->data = data, object->size = size, object->time = 0, *made = object;
      return 0;
    }
  }
  return OUT_OF_MEMORY;
}

static int destroy(Object* object, enum Kind kind) {
  IN_CONTEXT;
  NEED(IS(object, kind), INVALID_HANDLE);
  free(object->data);
  object->kind = FREE;
  return 0;
}

static Object* holder(uint64_t address, size_t size) {
  for (Object* object = fake_objects; object < fake_objects + MOST_OBJECTS; ++object) {
    const uint64_t start = (uint64_t)object->data;
    if (object->kind == MEMORY && address >= start && address + size <= start + object->size) return object;
  }
  return NULL;
}

int muInit(unsigned flags) { return started = !flags, flags ? INVALID_VALUE : 0; }
int muDriverGetVersion(int* version) { return *version = 30100, 0; }
int muGetErrorName(int status, const char** name) { return *name = status == INVALID_CONTEXT ? "MUSA_ERROR_INVALID_CONTEXT" : "MUSA_ERROR", 0; }
int muGetErrorString(int status, const char** text) { return *text = "the fake driver refuses", 0; }

int muDeviceGetCount(int* count) { return *count = 1, started ? 0 : NOT_INITIALIZED; }
int muDeviceGet(int* device, int index) { return *device = 7, index ? INVALID_DEVICE : 0; }
int muDeviceGetName(char* name, int length, int device) { return strncpy(name, "Fake S4000", length), device == 7 ? 0 : INVALID_DEVICE; }
int muDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = 48ull << 30, device == 7 ? 0 : INVALID_DEVICE; }
int muDeviceGetAttribute(int* value, int attribute, int device) {
  const int values[98] = {[1] = 1024, [8] = SHARED_BYTES, [10] = 128, [16] = 2, [38] = 1 << 10,
                          [75] = fake_major, [76] = fake_minor, [97] = SHARED_BYTES};
  NEED(device == 7, INVALID_DEVICE);
  NEED(attribute > 0 && attribute < 98, INVALID_VALUE);
  return *value = values[attribute], 0;
}

int muDevicePrimaryCtxRetain(void** made, int device) { return *made = &context, device == 7 ? 0 : INVALID_DEVICE; }
int muDevicePrimaryCtxRelease(int device) { return device == 7 ? 0 : INVALID_DEVICE; }
int muCtxGetCurrent(void** current) { return *current = depth ? &context : NULL, 0; }
int muCtxPushCurrent_v2(void* pushed) { return pushed == &context ? (++depth, 0) : INVALID_CONTEXT; }
int muCtxPopCurrent_v2(void** popped) { IN_CONTEXT; return --depth, *popped = &context, 0; }
int muCtxSynchronize(void) { IN_CONTEXT; return 0; }

int muModuleLoadData(Object** module, const char* image) {
  IN_CONTEXT;
  NEED(!strncmp(image, "FATBIN", 6), INVALID_IMAGE);
  return make(module, MODULE, strdup(image), 0);
}
int muModuleUnload(Object* module) { return destroy(module, MODULE); }
int muModuleGetFunction(Object** function, Object* module, const char* name) {
  IN_CONTEXT;
  NEED(IS(module, MODULE), INVALID_HANDLE);
  NEED(strstr(module->data, name), NOT_FOUND);
  return make(function, FUNCTION, strdup(module->data), 0);
}
int muFuncGetAttribute(int* value, int attribute, Object* function) {
  NEED(IS(function, FUNCTION), INVALID_HANDLE);
  return *value = attribute == 0 ? fake_most_threads : 0, 0;
}
int muFuncSetAttribute(Object* function, int attribute, int value) {
  NEED(IS(function, FUNCTION), INVALID_HANDLE);
  NEED(attribute == 8 && value <= SHARED_BYTES, INVALID_VALUE);
  return function->size = value, 0;
}

int muLaunchKernel(Object* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Object* stream, void** parameters, void** extra) {
  ON(stream);
  NEED(IS(function, FUNCTION), INVALID_HANDLE);
  NEED(!extra && shared <= function->size, INVALID_VALUE);
  if (bx * by * bz > fake_most_threads) abort();  // as the real one may
  ++fake_launches, fake_last_stream = stream;
  return fake_launch(function->data, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, parameters[0]);
}

int muMemAlloc_v2(uint64_t* address, size_t size) {
  Object* object;
  IN_CONTEXT;
  NEED(size, INVALID_VALUE);
  NEED(size <= MEMORY_BYTES, OUT_OF_MEMORY);
  *address = (uint64_t)memset(aligned_alloc(256, size + -size % 256), 0xFF, size);
  return make(&object, MEMORY, (char*)*address, size);
}
int muMemFree_v2(uint64_t address) { return destroy(holder(address, 1), MEMORY); }
int muMemGetInfo_v2(size_t* free, size_t* total) { IN_CONTEXT; return *free = *total = MEMORY_BYTES, 0; }

static int copy(void* to, const void* from, size_t size, int in_range) {
  IN_CONTEXT;
  NEED(in_range, INVALID_VALUE);
  return memmove(to, from, size), 0;
}
int muMemcpyHtoD_v2(uint64_t to, const void* from, size_t size) { return copy((void*)to, from, size, !!holder(to, size)); }
int muMemcpyDtoH_v2(void* to, uint64_t from, size_t size) { return copy(to, (void*)from, size, !!holder(from, size)); }
int muMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t size) {
  return copy((void*)to, (void*)from, size, holder(to, size) && holder(from, size));
}
int muMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t size, Object* stream) { ON(stream); return muMemcpyDtoD_v2(to, from, size); }
int muMemsetD8_v2(uint64_t to, unsigned char byte, size_t size) {
  IN_CONTEXT;
  NEED(holder(to, size), INVALID_VALUE);
  return memset((void*)to, byte, size), 0;
}
int muMemsetD8Async(uint64_t to, unsigned char byte, size_t size, Object* stream) { ON(stream); return muMemsetD8_v2(to, byte, size); }

int muStreamCreate(Object** stream, unsigned flags) { IN_CONTEXT; NEED(flags <= 1, INVALID_VALUE); return make(stream, STREAM, NULL, 0); }
int muStreamDestroy_v2(Object* stream) { return destroy(stream, STREAM); }
int muStreamSynchronize(Object* stream) { ON(stream); return 0; }
int muStreamWaitEvent(Object* stream, Object* event, unsigned flags) { ON(stream); return IS(event, EVENT) && !flags ? 0 : INVALID_HANDLE; }

int muEventCreate(Object** event, unsigned flags) { IN_CONTEXT; return make(event, EVENT, NULL, flags); }
int muEventDestroy_v2(Object* event) { return destroy(event, EVENT); }
int muEventRecord(Object* event, Object* stream) {
  struct timespec now;
  ON(stream);
  NEED(IS(event, EVENT), INVALID_HANDLE);
  clock_gettime(CLOCK_MONOTONIC, &now);
  return event->time = now.tv_sec * 1e3 + now.tv_nsec / 1e6, 0;
}
int muEventSynchronize(Object* event) { return IS(event, EVENT) ? 0 : INVALID_HANDLE; }
int muEventElapsedTime(float* ms, Object* start, Object* end) {
  NEED(IS(start, EVENT) && IS(end, EVENT) && start->time && end->time && !start->size && !end->size, INVALID_HANDLE);
  return *ms = end->time - start->time, 0;
}

int mublasCreate(Object** handle) { IN_CONTEXT; return make(handle, BLAS, NULL, 0); }
int mublasSetStream(Object* handle, Object* stream) { ON(stream); return fake_last_stream = stream, !IS(handle, BLAS); }
int mublasGemmEx(Object* handle, int a_order, int b_order, int m, int n, int k, const float* alpha, const void* a, int a_type,
                 int lda, const void* b, int b_type, int ldb, const float* beta, void* c, int c_type, int ldc, int compute, int algorithm) {
  IN_CONTEXT;
  NEED(IS(handle, BLAS) && *beta == 0 && compute == 68 && algorithm <= 1 && a_type == b_type, INVALID_VALUE);
  NEED((a_order == 111 || a_order == 112) && (b_order == 111 || b_order == 112), INVALID_VALUE);
  NEED(lda >= (a_order == 111 ? m : k) && ldb >= (b_order == 111 ? k : n) && ldc >= m, INVALID_VALUE);
  return fake_gemm((int[]){a_order, b_order, m, n, k, lda, ldb, ldc, a_type, c_type}, *alpha, a, b, c);
}
