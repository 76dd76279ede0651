/* A stand-in for libcuda.so.1, for tests on machines without a GPU. It is not hardware.
 *
 * Device memory is a memfd behind addresses that the CPU cannot touch. Each stream is a thread,
 * and runs a batch backwards. It is stricter than NVIDIA's driver: host memory must be registered,
 * and freeing what a queued copy needs is counted as a misuse. A test steers a process, and reads
 * its counters, through the file $STAND_IN_CUDA_DIR/<pid>; see stand_in.py.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700, ALREADY_REGISTERED = 712, NOT_REGISTERED = 713,
};
enum { GPUS = 4, MAX_RANGES = 4096, MAX_PUSHES = 16, LEGACY_STREAM = 1, PER_THREAD_FLAG = 2, RELAXED_CAPTURE = 2 };

static volatile struct { /* in step with Panel in stand_in.py */
    int64_t copy_delay_us, hold_copies, lose_copies, skip_batches, pace_bytes_per_s, allow_pageable;
    int64_t fail_after, fail_times, fail_code;
    int64_t open_handles, registered_bytes, contexts, streams, events;
    int64_t batches, batched_copies, largest_batch, single_copies, queued_copies, misuses;
    int64_t largest_registration, strict_registrations, context_pushes;
    char fail_call[48];
} *panel;

typedef uint64_t Address;
typedef struct { char bytes[16]; } Uuid;
typedef struct { int64_t pid, fd, inode, size, gpu, unused[3]; } Handle;
typedef struct { int source_order, location_hints[4]; unsigned flags; } Attributes;
typedef struct { int gpu; } Context;
typedef struct {
    enum { OWN, VMM, IMPORTED, HOST } kind;
    Address base;
    size_t size;
    char *bytes;
    int gpu, references, portable;
    Handle handle;
} Range;
typedef struct { Address to, from; size_t size; } Piece;
typedef struct Work {
    struct Work *next;
    int64_t delay_us, ends_at_ns;
    char *result; /* compute, which writes this to its one piece; NULL for a copy */
    size_t count;
    Piece pieces[];
} Work;
typedef struct { int gpu, error, started, destroyed; uint64_t queued, done; int64_t busy_until_ns; Work *first, *last; } Stream;
typedef struct { int gpu; Stream *stream; uint64_t position; } Event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int visible[GPUS], visible_count, range_count;
static Context contexts[GPUS] = {{0}, {1}, {2}, {3}};
static Stream legacy_streams[GPUS] = {{.gpu = 0}, {.gpu = 1}, {.gpu = 2}, {.gpu = 3}};
static Range ranges[MAX_RANGES];
static __thread Context *pushed[MAX_PUSHES];
static __thread int pushes, capture_mode;

static int injected(const char *call) {
    if (!panel->fail_times || strcmp(call, (const char *)panel->fail_call)) return OK;
    if (panel->fail_after) return panel->fail_after--, OK;
    panel->fail_times--;
    return panel->fail_code;
}

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define ENTER if (!visible_count) return NOT_INITIALIZED; LOCKED; TRY(injected(__func__))
#define IN_CONTEXT ENTER; if (!pushes) return INVALID_CONTEXT
#define GPU (pushed[pushes - 1]->gpu)

static int driver_version(void) {
    const char *version = getenv("STAND_IN_CUDA_VERSION");
    return version ? atoi(version) : 13000;
}

/* Devices and contexts */

int cuInit(unsigned flags) {
    LOCKED;
    if (flags) return INVALID_VALUE;
    if (visible_count) return OK;
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("STAND_IN_CUDA_DIR"), getpid());
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, sizeof *panel)) return NOT_INITIALIZED;
    panel = mmap(NULL, sizeof *panel, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    const char *order = getenv("CUDA_VISIBLE_DEVICES");
    for (const char *c = order ? order : "0,1,2,3"; *c && visible_count < GPUS; c++) {
        if (*c >= '0' && *c < '0' + GPUS) visible[visible_count++] = *c - '0';
        else if (*c != ',') break;
    }
    return visible_count ? OK : NO_DEVICE;
}

static int known(int device) { return device >= 0 && device < visible_count ? OK : INVALID_DEVICE; }

int cuDriverGetVersion(int *version) { return *version = driver_version(), OK; }
int cuDeviceGetCount(int *count) { ENTER; return *count = visible_count, OK; }
int cuDeviceGet(int *device, int ordinal) { ENTER; return *device = ordinal, known(ordinal); }

int cuDeviceGetName(char *name, int size, int device) {
    ENTER; TRY(known(device));
    return snprintf(name, size, "stand-in %d (not a GPU)", visible[device]), OK;
}

int cuDeviceGetUuid(Uuid *uuid, int device) {
    ENTER; TRY(known(device));
    memset(uuid, 0xa0 + visible[device], sizeof *uuid);
    return uuid->bytes[1] = 0, OK; /* it is not a string */
}

/* Before 11.4 the call named the parent, which all instances of a MIG GPU share. */
static int uuid_of_parent(Uuid *uuid, int device) { return memset(uuid, 0xee, sizeof *uuid), known(device); }

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    ENTER; TRY(known(device));
    panel->contexts |= 1 << visible[device];
    return *context = &contexts[visible[device]], OK;
}

int cuCtxPushCurrent(Context *context) {
    ENTER;
    if (context < contexts || context >= contexts + GPUS || pushes == MAX_PUSHES) return INVALID_CONTEXT;
    return panel->context_pushes++, pushed[pushes++] = context, OK;
}

int cuCtxPopCurrent(Context **context) { IN_CONTEXT; return *context = pushed[--pushes], OK; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int wanted = *mode;
    if (wanted < 0 || wanted > 2) return INVALID_VALUE;
    return *mode = capture_mode, capture_mode = wanted, OK;
}

/* Memory */

static Range *range_at(Address address) {
    for (Range *range = ranges; range < ranges + range_count; range++)
        if (address - range->base < range->size) return range;
    return NULL;
}

static int map_device_memory(Address *address, int kind, int fd, Handle handle) {
    if (range_count == MAX_RANGES) return OUT_OF_MEMORY;
    char *bytes = mmap(NULL, handle.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    char *base = mmap(NULL, handle.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED || base == MAP_FAILED) return OUT_OF_MEMORY;
    ranges[range_count++] = (Range){kind, (Address)base, handle.size, bytes, handle.gpu, 1, 0, handle};
    return *address = (Address)base, OK;
}

static void drop(Range *range) {
    if (range->kind != HOST) munmap(range->bytes, range->size), munmap((void *)range->base, range->size);
    *range = ranges[--range_count];
}

static int allocate(Address *address, size_t size, int kind, int gpu) {
    struct stat file;
    if (!size) return INVALID_VALUE;
    int fd = memfd_create("stand-in-gpu", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, size) || fstat(fd, &file)) return OUT_OF_MEMORY;
    return map_device_memory(address, kind, fd, (Handle){getpid(), fd, file.st_ino, size, gpu, {0}});
}

int cuMemAlloc(Address *address, size_t size) { IN_CONTEXT; return allocate(address, size, OWN, GPU); }

int cuMemGetAddressRange(Address *base, size_t *size, Address address) {
    IN_CONTEXT;
    Range *range = range_at(address);
    if (!range || range->kind == HOST) return NOT_FOUND;
    return *base = range->base, *size = range->size, OK;
}

int cuPointerGetAttribute(void *value, int attribute, Address address) {
    ENTER;
    Range *range = range_at(address);
    if (!range || attribute != 10) return INVALID_VALUE; /* IS_LEGACY_CUDA_IPC_CAPABLE alone */
    return *(char *)value = range->kind == OWN, OK;
}

int cuIpcGetMemHandle(Handle *handle, Address address) {
    IN_CONTEXT;
    Range *range = range_at(address);
    if (!range || range->kind != OWN || range->base != address) return INVALID_VALUE;
    return range->gpu == GPU ? (*handle = range->handle, OK) : INVALID_CONTEXT;
}

int cuIpcOpenMemHandle(Address *address, Handle handle, unsigned flags) {
    IN_CONTEXT;
    if (flags != 1) return INVALID_VALUE;
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    for (Range *range = ranges; range < ranges + range_count; range++)
        if (range->kind == IMPORTED && !memcmp(&range->handle, &handle, sizeof handle))
            return range->references++, *address = range->base, OK;
    char path[64];
    struct stat file;
    snprintf(path, sizeof path, "/proc/%lld/fd/%lld", (long long)handle.pid, (long long)handle.fd);
    if (stat(path, &file) || (int64_t)file.st_ino != handle.inode || file.st_size != handle.size)
        return INVALID_HANDLE;
    if (handle.gpu != GPU) return INVALID_DEVICE; /* these GPUs are not peers */
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return INVALID_HANDLE;
    int status = map_device_memory(address, IMPORTED, fd, handle);
    close(fd);
    return panel->open_handles += !status, status;
}

int cuIpcCloseMemHandle(Address address) {
    IN_CONTEXT;
    Range *range = range_at(address);
    if (!range || range->kind != IMPORTED || range->base != address) return panel->misuses++, INVALID_VALUE;
    if (range->gpu != GPU) return panel->misuses++, INVALID_CONTEXT;
    if (!--range->references) drop(range), panel->open_handles--;
    return OK;
}

int cuMemHostRegister(void *bytes, size_t size, unsigned flags) {
    IN_CONTEXT;
    Address base = (Address)bytes;
    if (!size || base % getpagesize() || msync(bytes, size, MS_ASYNC)) return INVALID_VALUE;
    for (Range *range = ranges; range < ranges + range_count; range++)
        if (base < range->base + range->size && range->base < base + size)
            return panel->misuses++, ALREADY_REGISTERED;
    if (range_count == MAX_RANGES) return OUT_OF_MEMORY;
    ranges[range_count++] = (Range){HOST, base, size, bytes, GPU, 1, flags & 1, {0}};
    if ((int64_t)size > panel->largest_registration) panel->largest_registration = size;
    panel->strict_registrations += capture_mode != RELAXED_CAPTURE;
    return panel->registered_bytes += size, OK;
}

int cuMemHostUnregister(void *bytes) {
    IN_CONTEXT;
    Range *range = range_at((Address)bytes);
    if (!range || range->kind != HOST || range->bytes != bytes) return panel->misuses++, NOT_REGISTERED;
    if (msync(bytes, range->size, MS_ASYNC)) panel->misuses++; /* unmapped while registered */
    panel->registered_bytes -= range->size;
    return drop(range), OK;
}

/* Where the CPU finds one side of a copy; NULL if it is not wholly within one range. */
static char *resolve(Address address, size_t size, int gpu) {
    Range *range = range_at(address);
    if (!size || range != range_at(address + size - 1)) return NULL;
    if (!range) return panel->allow_pageable ? (char *)address : NULL;
    return range->gpu == gpu || range->portable ? range->bytes + (address - range->base) : NULL;
}

/* Streams and events */

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void nap(int64_t microseconds) {
    pthread_mutex_unlock(&lock);
    if (microseconds) usleep(microseconds);
    pthread_mutex_lock(&lock);
}

static void run(Stream *stream, Work *work) {
    nap(work->delay_us);
    for (int64_t left_ns; (left_ns = work->ends_at_ns - now_ns()) > 0;) nap(left_ns / 1000 + 1);
    while (!work->result && panel->hold_copies) nap(1000);
    for (size_t i = work->count; i-- && !stream->error; nap(0)) {
        Piece piece = work->pieces[i];
        char *to = resolve(piece.to, piece.size, stream->gpu);
        char *from = work->result ? work->result : resolve(piece.from, piece.size, stream->gpu);
        if (!to || !from) panel->misuses++, stream->error = ILLEGAL_ADDRESS;
        else if (!(stream->error = injected("dma")) && !panel->lose_copies) memcpy(to, from, piece.size);
    }
}

static void *serve(void *argument) {
    Stream *stream = argument;
    LOCKED;
    while (stream->first || !stream->destroyed) {
        Work *work = stream->first;
        if (!work) { pthread_cond_wait(&changed, &lock); continue; }
        run(stream, work);
        stream->first = work->next, stream->done++, panel->queued_copies -= !work->result;
        free(work->result), free(work);
        pthread_cond_broadcast(&changed);
    }
    return NULL; /* the stream is never freed, so that a use after its destruction is caught */
}

static int enqueue(Stream *stream, Work *work) {
    pthread_t thread;
    if (!stream->started++) pthread_create(&thread, NULL, serve, stream), pthread_detach(thread);
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work, stream->queued++, panel->queued_copies += !work->result;
    return pthread_cond_broadcast(&changed), OK;
}

static int await(Stream *stream, uint64_t position) {
    while (stream->done < position) pthread_cond_wait(&changed, &lock);
    int error = stream->error; /* reported once; on hardware it would end the context */
    return stream->error = OK, error;
}

static int find_stream(Stream **stream) {
    if ((uintptr_t)*stream <= LEGACY_STREAM) *stream = &legacy_streams[GPU];
    return (*stream)->destroyed || (*stream)->gpu != GPU ? (panel->misuses++, INVALID_HANDLE) : OK;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    IN_CONTEXT;
    if (flags != 1) return INVALID_VALUE; /* a blocking stream would hold up the engine's */
    *stream = calloc(1, sizeof **stream);
    return (*stream)->gpu = GPU, panel->streams++, OK;
}

int cuStreamDestroy(Stream *stream) {
    IN_CONTEXT; TRY(find_stream(&stream));
    return stream->destroyed = 1, panel->streams--, pthread_cond_broadcast(&changed), OK;
}

int cuStreamSynchronize(Stream *stream) {
    IN_CONTEXT; TRY(find_stream(&stream));
    return await(stream, stream->queued);
}

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    if (flags != 3) return INVALID_VALUE; /* one that spins would take a core from the engine */
    *event = calloc(1, sizeof **event);
    return (*event)->gpu = GPU, panel->events++, OK;
}

int cuEventRecord(Event *event, Stream *stream) {
    IN_CONTEXT; TRY(find_stream(&stream));
    if (event->gpu != GPU) return INVALID_HANDLE;
    return event->stream = stream, event->position = stream->queued, OK;
}

/* With per-thread default streams, stream 0 is one on which no test queues anything. */
static int record_per_thread(Event *event, Stream *stream) { return stream ? cuEventRecord(event, stream) : OK; }

int cuEventSynchronize(Event *event) { IN_CONTEXT; return event->stream ? await(event->stream, event->position) : OK; }
int cuEventDestroy(Event *event) { IN_CONTEXT; return free(event), panel->events--, OK; }

/* Copies */

static int copy(Address *to, Address *from, size_t *sizes, size_t count, size_t *failed, Stream *stream) {
    TRY(find_stream(&stream));
    for (*failed = 0; *failed < count; ++*failed)
        if (!resolve(to[*failed], sizes[*failed], GPU) || !resolve(from[*failed], sizes[*failed], GPU))
            return INVALID_VALUE;
    Work *work = calloc(1, sizeof *work + count * sizeof(Piece));
    for (size_t i = 0; i < count; i++) work->pieces[i] = (Piece){to[i], from[i], sizes[i]};
    work->count = count, work->delay_us = panel->copy_delay_us;
    return enqueue(stream, work);
}

/* A model of a bus: the batch moves nothing, and ends when its bytes would have had their turn. */
static int pace(size_t *sizes, size_t count, Stream *stream) {
    TRY(find_stream(&stream));
    double bytes = 0;
    while (count) bytes += sizes[--count];
    if (stream->busy_until_ns < now_ns()) stream->busy_until_ns = now_ns();
    Work *work = calloc(1, sizeof *work);
    work->ends_at_ns = stream->busy_until_ns += bytes * 1e9 / panel->pace_bytes_per_s;
    return enqueue(stream, work);
}

int cuMemcpyAsync(Address to, Address from, size_t size, Stream *stream) {
    IN_CONTEXT;
    size_t failed;
    return panel->single_copies++, copy(&to, &from, &size, 1, &failed, stream);
}

int cuMemcpyBatchAsync(Address *to, Address *from, size_t *sizes, size_t count, Attributes *attributes,
                       size_t *starts, size_t attribute_count, size_t *failed, Stream *stream) {
    IN_CONTEXT;
    if ((uintptr_t)stream <= LEGACY_STREAM || !count || attribute_count != 1 || starts[0]) return INVALID_VALUE;
    if (attributes->source_order != 1 || attributes->flags > 1) return INVALID_VALUE;
    if ((int64_t)count > panel->largest_batch) panel->largest_batch = count;
    panel->batches++, panel->batched_copies += count;
    if (panel->pace_bytes_per_s) return pace(sizes, count, stream);
    return panel->skip_batches ? OK : copy(to, from, sizes, count, failed, stream);
}

static int batch_since_13(Address *to, Address *from, size_t *sizes, size_t count, Attributes *attributes,
                          size_t *starts, size_t attribute_count, Stream *stream) {
    size_t failed;
    return cuMemcpyBatchAsync(to, from, sizes, count, attributes, starts, attribute_count, &failed, stream);
}

int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *outcome) {
#define CALL(function) {#function, function}
    static const struct { const char *name; void *address; } calls[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2}, CALL(cuInit), CALL(cuDriverGetVersion),
        CALL(cuDeviceGetCount), CALL(cuDeviceGet), CALL(cuDeviceGetName), CALL(cuDeviceGetUuid),
        CALL(cuDevicePrimaryCtxRetain), CALL(cuCtxPushCurrent), CALL(cuCtxPopCurrent),
        CALL(cuThreadExchangeStreamCaptureMode), CALL(cuMemAlloc), CALL(cuMemGetAddressRange),
        CALL(cuPointerGetAttribute), CALL(cuIpcGetMemHandle), CALL(cuIpcOpenMemHandle),
        CALL(cuIpcCloseMemHandle), CALL(cuMemHostRegister), CALL(cuMemHostUnregister),
        CALL(cuStreamCreate), CALL(cuStreamDestroy), CALL(cuStreamSynchronize), CALL(cuEventCreate),
        CALL(cuEventRecord), CALL(cuEventSynchronize), CALL(cuEventDestroy), CALL(cuMemcpyAsync),
        CALL(cuMemcpyBatchAsync),
    };
    *address = NULL;
    if (version > driver_version()) return INVALID_VALUE;
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (!strcmp(name, calls[i].name)) *address = calls[i].address;
    if (*address == cuDeviceGetUuid && version < 11040) *address = uuid_of_parent;
    if (*address == cuEventRecord && flags == PER_THREAD_FLAG) *address = record_per_thread;
    if (*address == cuMemcpyBatchAsync && version >= 13000) *address = batch_since_13;
    if (*address == cuMemcpyBatchAsync && (version < 12080 || getenv("STAND_IN_CUDA_NULL_BATCH"))) *address = NULL;
    if (outcome) *outcome = !*address;
    return OK;
}

/* What torch would do for a test. Its work goes on the legacy stream, as torch's does. */

int stand_in_allocate(Address *address, size_t size, int device, int vmm) {
    ENTER; TRY(known(device));
    return allocate(address, size, vmm ? VMM : OWN, visible[device]);
}

int stand_in_free(Address address) {
    ENTER;
    Stream *stream = &legacy_streams[range_at(address)->gpu];
    await(stream, stream->queued);
    return close(range_at(address)->handle.fd), drop(range_at(address)), OK;
}

int stand_in_compute(Address address, const char *result, int64_t delay_us) {
    ENTER;
    Range *range = range_at(address);
    Work *work = calloc(1, sizeof *work + sizeof(Piece));
    work->result = memcpy(malloc(range->size), result, range->size);
    work->count = 1, work->pieces[0] = (Piece){address, 0, range->size}, work->delay_us = delay_us;
    return enqueue(&legacy_streams[range->gpu], work);
}

int stand_in_bytes(Address address, char **bytes) {
    ENTER;
    Stream *stream = &legacy_streams[range_at(address)->gpu];
    TRY(await(stream, stream->queued));
    return *bytes = range_at(address)->bytes, OK;
}

int stand_in_thread_state(void) { return pushes << 8 | capture_mode; }
