// A model of NVIDIA's driver with two GPUs, written from its documentation and never compared with it.
//
// A device pointer is no address of the host's. A copy is made only when it is waited for, so one that is not waited
// for goes wrong. GPU 0 exports dma-bufs, which need a flush; GPU 1 exports none. A broken rule aborts the process.
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_SUPPORTED = 801 };
enum { GPUS = 2, MOST_ALLOCATIONS = 256, SPAN_BITS = 32 };

#define require(rule) ((rule) ? (void)0 : (fprintf(stderr, "modelled GPU: %s needs %s\n", __func__, #rule), abort()))

// The nth has the device pointer n << SPAN_BITS, and its bytes in a file.
static struct allocation {
  int gpu, file;
  size_t size;
  bool is_synchronous;
} allocations[MOST_ALLOCATIONS];
static _Atomic unsigned last_allocation;

// A context is the address of its count of holders.
static _Atomic int holders[GPUS];
static __thread _Atomic int *contexts[8];
static __thread int depth;

// What tests ask about.
static _Atomic int objects, flushes;
int modelled_objects(void) { return objects + holders[0] + holders[1]; }
int modelled_flushes(void) { return flushes; }
int modelled_depth(void) { return depth; }

// -1 if this thread has no context.
static int current_gpu(void) {
  return depth > 0 && *contexts[depth - 1] > 0 ? contexts[depth - 1] - holders : -1;
}

static struct allocation *at(uint64_t address, size_t size) {
  struct allocation *found = &allocations[(address >> SPAN_BITS) % MOST_ALLOCATIONS];
  return address >> SPAN_BITS <= last_allocation && found->size > 0 && (uint32_t)address + size <= found->size ? found : NULL;
}

// ---- Devices and contexts

int cuInit(unsigned flags) { return 0; }

int cuDeviceGet(int *device, int ordinal) { return (unsigned)(*device = ordinal) < GPUS ? 0 : INVALID_DEVICE; }

int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
  enum { FLUSH_WRITES_OPTIONS = 117, DMA_BUF_SUPPORTED = 124 };
  *value = attribute == FLUSH_WRITES_OPTIONS || (attribute == DMA_BUF_SUPPORTED && gpu == 0);
  return 0;
}

int cuDevicePrimaryCtxRetain(_Atomic int **context, int gpu) {
  ++*(*context = &holders[gpu]);
  return 0;
}

int cuDevicePrimaryCtxRelease_v2(int gpu) {
  require(holders[gpu]-- > 0);
  return 0;
}

int cuCtxPushCurrent_v2(_Atomic int *context) {
  require(depth < 8);
  contexts[depth++] = context;
  return 0;
}

int cuCtxPopCurrent_v2(_Atomic int **context) {
  require(depth > 0);
  *context = contexts[--depth];
  return 0;
}

int cuCtxGetCurrent(_Atomic int **context) {
  *context = depth ? contexts[depth - 1] : NULL;
  return 0;
}

int cuCtxSetCurrent(_Atomic int *context) {
  depth += depth == 0;
  contexts[depth - 1] = context;
  return 0;
}

int cuCtxSynchronize(void) {
  require(current_gpu() >= 0);
  return 0;
}

// ---- Memory

int cuMemAlloc_v2(uint64_t *address, size_t size) {
  require(size > 0 && current_gpu() >= 0);
  if (size >> SPAN_BITS) return OUT_OF_MEMORY;
  unsigned number = ++last_allocation;
  require(number < MOST_ALLOCATIONS);
  allocations[number] = (struct allocation){current_gpu(), memfd_create("gpu", MFD_CLOEXEC), size};
  // New memory is not zeroed.
  require(ftruncate(allocations[number].file, size) == 0 && pwrite(allocations[number].file, "?", 1, 0) == 1);
  *address = (uint64_t)number << SPAN_BITS;
  objects++;
  return 0;
}

int cuMemFree_v2(uint64_t address) {
  struct allocation *allocation = at(address, 0);
  require(allocation && (uint32_t)address == 0 && allocation->gpu == current_gpu());
  close(allocation->file);
  allocation->size = 0;
  objects--;
  return 0;
}

int cuMemsetD8_v2(uint64_t address, unsigned char byte, size_t size) {
  struct allocation *allocation = at(address, size);
  require(allocation && byte == 0 && size == allocation->size);
  return ftruncate(allocation->file, 0) || ftruncate(allocation->file, size);
}

int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
  enum { MEMORY_TYPE = 2, DEVICE = 2, DEVICE_ORDINAL = 9, RANGE_START = 11, RANGE_SIZE = 12 };
  struct allocation *allocation = at(address, 1);
  if (!allocation) return INVALID_VALUE;
  switch (attribute) {
    case MEMORY_TYPE: *(unsigned *)value = DEVICE; return 0;
    case DEVICE_ORDINAL: *(int *)value = allocation->gpu; return 0;
    case RANGE_START: *(uint64_t *)value = address >> SPAN_BITS << SPAN_BITS; return 0;
    case RANGE_SIZE: *(size_t *)value = allocation->size; return 0;
    default: return INVALID_VALUE;
  }
}

int cuPointerSetAttribute(const unsigned *value, int attribute, uint64_t address) {
  enum { SYNC_MEMOPS = 6 };
  require(attribute == SYNC_MEMOPS && at(address, 0));
  at(address, 0)->is_synchronous = *value;
  return 0;
}

int cuMemGetHandleForAddressRange(int *descriptor, uint64_t address, size_t size, int type, unsigned long long flags) {
  struct allocation *allocation = at(address, size);
  require(current_gpu() == 0 && type == 1 && (address | size) % getpagesize() == 0);
  if (!allocation || size == 0) return INVALID_VALUE;
  require(allocation->is_synchronous);
  // A file cannot begin in the middle of another.
  if ((uint32_t)address) return NOT_SUPPORTED;
  *descriptor = dup(allocation->file);
  return 0;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  require(current_gpu() == 0 && scope >= 100);
  flushes++;
  return 0;
}

int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) {
  require(current_gpu() >= 0);
  objects++;
  return 0;
}

int cuMemHostUnregister(void *start) {
  require(current_gpu() >= 0);
  objects--;
  return 0;
}

// ---- Streams

struct copy {
  struct copy *next;
  bool is_to_host;
  void *host;
  uint64_t address;
  size_t size;
};

// A stream is the list of its copies, and an event the stream on which it was recorded.
typedef struct copy **stream_t;

int cuStreamCreate(stream_t *stream, unsigned flags) {
  require(current_gpu() >= 0);
  *stream = calloc(1, sizeof **stream);
  objects++;
  return 0;
}

int cuStreamDestroy_v2(stream_t stream) {
  require(!*stream);
  free(stream);
  objects--;
  return 0;
}

int cuStreamWaitEvent(stream_t stream, stream_t *event, unsigned flags) { return 0; }

int cuEventCreate(stream_t **event, unsigned flags) {
  require(current_gpu() >= 0);
  *event = calloc(1, sizeof **event);
  objects++;
  return 0;
}

int cuEventDestroy_v2(stream_t *event) {
  free(event);
  objects--;
  return 0;
}

int cuEventRecord(stream_t *event, stream_t stream) {
  *event = stream;
  return 0;
}

int cuStreamSynchronize(stream_t stream) {
  for (struct copy *copy; stream && (copy = *stream); free(copy)) {
    *stream = copy->next;
    struct allocation *allocation = at(copy->address, copy->size);
    require(allocation);
    off_t offset = (uint32_t)copy->address;
    ssize_t moved = copy->is_to_host ? pread(allocation->file, copy->host, copy->size, offset)
                                     : pwrite(allocation->file, copy->host, copy->size, offset);
    require(moved == (ssize_t)copy->size);
  }
  return 0;
}

int cuEventSynchronize(stream_t *event) { return cuStreamSynchronize(*event); }

static int enqueue(stream_t stream, struct copy copy) {
  require(at(copy.address, copy.size) && at(copy.address, 0)->gpu == current_gpu());
  struct copy *own = NULL;
  stream_t list = stream ? stream : &own;
  copy.next = *list;
  *(*list = malloc(sizeof copy)) = copy;
  // The null stream's copies are made at once.
  return cuStreamSynchronize(&own);
}

int cuMemcpyDtoHAsync_v2(void *host, uint64_t address, size_t size, stream_t stream) {
  return enqueue(stream, (struct copy){NULL, true, host, address, size});
}

int cuMemcpyHtoDAsync_v2(uint64_t address, void *host, size_t size, stream_t stream) {
  return enqueue(stream, (struct copy){NULL, false, host, address, size});
}
