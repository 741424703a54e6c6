// The native entry of a sequence of launches: what cuda_launch.py does, for a caller in C++.
//
// native_launch.py fills in these structs once, and a call only reads them, so threads need no lock. The driver's
// functions come as addresses, so this needs none of CUDA's headers or libraries.
#include <gemm/native.h>

#include <cstring>

namespace {

using gemm::Word;

constexpr int most_bytes = 4096, most_arguments = 64;  // native_launch.py checks both
constexpr int map_words = 16;
// The handles 0, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD each stand for a stream of the current context.
constexpr uintptr_t last_null_stream = 2;

// The driver's CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  void* attributes;
  unsigned attribute_count;
};

struct Driver {
  int (*cuLaunchKernelEx)(const LaunchConfig*, void* function, void** arguments, void** extra);
  int (*cuTensorMapReplaceAddress)(void* map, uint64_t address);
  int (*cuStreamIsCapturing)(void* stream, int* status);
  int (*cuStreamGetCtx)(void* stream, void** context);
  int (*cuCtxGetId)(void* context, unsigned long long* id);
  int (*cuCtxGetCurrent)(void** context);
  int (*cuCtxGetDevice)(int* device);
  int (*cuCtxPushCurrent_v2)(void* context);
  int (*cuCtxPopCurrent_v2)(void** context);
};

template <class Element>
struct Array {
  const Element* elements;
  int64_t size;

  const Element* begin() const { return elements; }
  const Element* end() const { return elements + size; }
};

// A field of the arguments that each call rewrites.
struct Field {
  enum Kind : int64_t { address, fp32, fp64, tensor_map } kind;
  int64_t start;
  // Its value is this one of the call's operands, plus an offset if it is an address.
  int64_t operand, offset;
  // For a tensor map: the bits to keep of what the driver writes.
  const uint64_t* kept;
};

struct Launch {
  void* function;
  const LaunchConfig* config;
  // The arguments with their constants in place, and where each one starts.
  Array<char> bytes;
  Array<int64_t> starts;
  Array<Field> fields;
};

struct Sequence {
  const Driver* driver;
  void* primary_context;
  int64_t device, starts_early;
  Array<Launch> launches;
};

int rewrite(const Driver& driver, const Field& field, Word value, char* bytes) {
  char* const place = bytes + field.start;
  const auto write = [place](auto value) { std::memcpy(place, &value, sizeof value); };
  switch (field.kind) {
    case Field::address: write(value.address + field.offset); break;
    case Field::fp32: write(static_cast<float>(value.number)); break;
    case Field::fp64: write(value.number); break;
    case Field::tensor_map:
      if (int status = driver.cuTensorMapReplaceAddress(place, value.address + field.offset)) return status;
      for (int i = 0; i < map_words; ++i) reinterpret_cast<uint64_t*>(place)[i] &= field.kept[i];
  }
  return 0;
}

int queue(const Driver& driver, const Launch& launch, const Word* operands, void* stream) {
  alignas(128) char bytes[most_bytes];
  std::memcpy(bytes, launch.bytes.elements, launch.bytes.size);
  for (const Field& field : launch.fields) {
    if (int status = rewrite(driver, field, operands[field.operand], bytes)) return status;
  }
  void* arguments[most_arguments];
  for (int i = 0; i < launch.starts.size; ++i) arguments[i] = bytes + launch.starts.elements[i];
  LaunchConfig config = *launch.config;
  config.stream = stream;
  return driver.cuLaunchKernelEx(&config, launch.function, arguments, nullptr);
}

int queue_all(const Sequence& sequence, const Word* operands, void* stream) {
  const Driver& driver = *sequence.driver;
  // Whether a node of a graph starts early depends on the node ahead of it. Python decides that for every caller.
  int is_capturing = 0;
  if (stream && sequence.starts_early && (driver.cuStreamIsCapturing(stream, &is_capturing) || is_capturing)) {
    return gemm::declined;
  }
  for (const Launch& launch : sequence.launches) {
    if (int status = queue(driver, launch, operands, stream)) {
      return &launch == sequence.launches.begin() ? gemm::declined : status;  // Python has the words for a failure
    }
  }
  return gemm::queued;
}

// The caller's context is kept if it is on this card, since the null stream is the current context's.
bool has_context(const Sequence& sequence) {
  void* context = nullptr;
  int device = -1;
  if (sequence.driver->cuCtxGetCurrent(&context) || !context) return false;
  return context == sequence.primary_context || (!sequence.driver->cuCtxGetDevice(&device) && device == sequence.device);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int gemm_run(const void* context, const Word* operands, void* stream) {
  const Sequence& sequence = *static_cast<const Sequence*>(context);
  if (has_context(sequence)) return queue_all(sequence, operands, stream);
  if (sequence.driver->cuCtxPushCurrent_v2(sequence.primary_context)) return gemm::declined;
  const int status = queue_all(sequence, operands, stream);
  void* popped;
  sequence.driver->cuCtxPopCurrent_v2(&popped);
  return status;
}

// A green context goes by its id, since a destroyed context's handle can be given out again.
extern "C" uint64_t gemm_share(const void* context, void* stream) {
  const Sequence& sequence = *static_cast<const Sequence*>(context);
  void* own = nullptr;
  unsigned long long id = 0;
  // With no current context, asking for that of a null stream is an error to compute-sanitizer.
  const bool is_null = reinterpret_cast<uintptr_t>(stream) <= last_null_stream;
  const int status = is_null ? sequence.driver->cuCtxGetCurrent(&own) : sequence.driver->cuStreamGetCtx(stream, &own);
  if (status || !own || own == sequence.primary_context) return 0;
  return sequence.driver->cuCtxGetId(own, &id) ? 0 : id + 1;
}

#pragma GCC visibility pop
