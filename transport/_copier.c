/* The host copier: copy(destinations, sources, sizes, max_threads).
 *
 * The first three are equally long arrays of int64. The caller has checked every range. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum {
    LINE_BYTES = 64,
    MIN_STREAM_BYTES = 512, /* below this, the unaligned ends dominate */
    SHARE_BYTES = 1 << 20,  /* what a thread claims at a time */
    THREAD_BYTES = 4 << 20, /* the least that is worth starting one for */
    MAX_THREADS = 16,
};

typedef void (*copy_lines_fn)(char *to, const char *from, size_t lines);
static copy_lines_fn stream_lines; /* NULL where the processor has no streaming stores */

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2"))) static void stream_avx2(char *to, const char *from, size_t lines) {
    for (; lines; lines--, to += LINE_BYTES, from += LINE_BYTES) {
        __m256i low = _mm256_loadu_si256((const __m256i *)from);
        __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
        _mm256_stream_si256((__m256i *)to, low);
        _mm256_stream_si256((__m256i *)to + 1, high);
    }
}

/* Intel's prefetchers stop at each page's edge, so four pages are read side by side. Loading
 * all before storing any keeps loads from waiting on stores at the same offset in another page. */
__attribute__((target("avx512f"))) static void stream_pages(char *to, const char *from,
                                                            size_t lines) {
    enum { PAGES = 4, PAGE_BYTES = 4096, ROW_LINES = 2, AHEAD_BYTES = 256 };
    enum { ROUND_BYTES = PAGES * PAGE_BYTES, ROUND_LINES = ROUND_BYTES / LINE_BYTES };
    for (; lines >= ROUND_LINES; lines -= ROUND_LINES, to += ROUND_BYTES, from += ROUND_BYTES) {
        for (size_t row = 0; row < PAGE_BYTES; row += ROW_LINES * LINE_BYTES) {
            __m512i held[PAGES * ROW_LINES];
#define AT(i) (row + (i) / ROW_LINES * PAGE_BYTES + (i) % ROW_LINES * LINE_BYTES)
#pragma GCC unroll 8
            for (int i = 0; i < PAGES * ROW_LINES; i++) {
                _mm_prefetch(from + AT(i) + AHEAD_BYTES, _MM_HINT_T0);
                held[i] = _mm512_loadu_si512(from + AT(i));
            }
#pragma GCC unroll 8
            for (int i = 0; i < PAGES * ROW_LINES; i++)
                _mm512_stream_si512((__m512i *)(to + AT(i)), held[i]);
        }
    }
    stream_avx2(to, from, lines);
}

static void stream_sse2(char *to, const char *from, size_t lines) {
    for (size_t i = 0; i < lines * (LINE_BYTES / sizeof(__m128i)); i++)
        _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
}

static copy_lines_fn choose_stream(void) {
    if (__builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f")) return stream_pages;
    return __builtin_cpu_supports("avx2") ? stream_avx2 : stream_sse2;
}

/* Streaming stores are weakly ordered: without this, a commit could overtake them. */
static void fence(void) { _mm_sfence(); }
#else
static copy_lines_fn choose_stream(void) { return NULL; }
static void fence(void) {}
#endif

static void copy_piece(char *to, const char *from, size_t size) {
    if (stream_lines && size >= MIN_STREAM_BYTES) {
        size_t head = -(uintptr_t)to % LINE_BYTES;
        size_t lines = (size - head) / LINE_BYTES;
        size_t done = head + lines * LINE_BYTES;
        if (head) memcpy(to, from, head);
        stream_lines(to + head, from + head, lines);
        to += done, from += done, size -= done;
    }
    if (size) memcpy(to, from, size);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* With every core copying, a lookup would wait for a time slice to end. A thread that computes
 * keeps the core for long, so after meeting one the offers stop for a while. */
static void offer_core(void) {
    enum { LONG_NS = 1000000, REST_FACTOR = 20 };
    static _Atomic int64_t rest_until_ns;
    int64_t offered_ns = now_ns();
    if (offered_ns < rest_until_ns) return;
    sched_yield();
    int64_t lost_ns = now_ns() - offered_ns;
    if (lost_ns > LONG_NS) rest_until_ns = offered_ns + REST_FACTOR * lost_ns;
}

struct plan {
    const int64_t *destinations, *sources, *sizes;
    size_t count;
    _Atomic int64_t claimed_bytes;
    cpu_set_t cores; /* the caller's; empty if they are not known */
};

/* Threads claim shares of the byte stream, so one that is descheduled holds up only its share. */
static void *work(void *argument) {
    struct plan *plan = argument;
    size_t piece = 0;
    int64_t piece_start = 0;
    while (piece < plan->count) {
        int64_t at = atomic_fetch_add(&plan->claimed_bytes, SHARE_BYTES);
        int64_t share_end = at + SHARE_BYTES;
        while (piece < plan->count && at < share_end) {
            int64_t piece_end = piece_start + plan->sizes[piece];
            if (at >= piece_end) {
                piece++, piece_start = piece_end;
                continue;
            }
            int64_t end = piece_end < share_end ? piece_end : share_end;
            copy_piece((char *)(intptr_t)plan->destinations[piece] + (at - piece_start),
                       (const char *)(intptr_t)plan->sources[piece] + (at - piece_start),
                       (size_t)(end - at));
            at = end;
        }
        if (piece < plan->count) offer_core();
    }
    fence();
    return NULL;
}

static void *help(void *argument) {
    struct plan *plan = argument;
    if (CPU_COUNT(&plan->cores)) sched_setaffinity(0, sizeof plan->cores, &plan->cores);
    return work(plan);
}

/* A new thread may be put on its parent's core, and left there for milliseconds. */
static void start_elsewhere(pthread_attr_t *attributes, struct plan *plan) {
    int own = sched_getcpu();
    if (own < 0 || sched_getaffinity(0, sizeof plan->cores, &plan->cores)) return;
    cpu_set_t others = plan->cores;
    CPU_CLR(own, &others);
    if (CPU_COUNT(&others)) pthread_attr_setaffinity_np(attributes, sizeof others, &others);
}

static void run(struct plan *plan, int max_threads) {
    int64_t total_bytes = 0;
    for (size_t piece = 0; piece < plan->count; piece++) total_bytes += plan->sizes[piece];
    int64_t wanted = total_bytes / THREAD_BYTES;
    int threads = wanted < max_threads ? (int)wanted : max_threads;
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    pthread_attr_t attributes;
    if (threads > 1 && pthread_attr_init(&attributes) == 0) {
        start_elsewhere(&attributes, plan);
        while (started + 1 < threads && started < MAX_THREADS &&
               pthread_create(&helpers[started], &attributes, help, plan) == 0)
            started++;
        pthread_attr_destroy(&attributes);
    }
    work(plan);
    while (started) pthread_join(helpers[--started], NULL);
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    Py_buffer destinations, sources, sizes;
    int max_threads;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "y*y*y*i", &destinations, &sources, &sizes, &max_threads))
        return NULL;
    int valid = destinations.len == sizes.len && sources.len == sizes.len &&
                sizes.len % sizeof(int64_t) == 0;
    if (valid) {
        struct plan plan = {destinations.buf, sources.buf, sizes.buf,
                            .count = sizes.len / sizeof(int64_t)};
        Py_BEGIN_ALLOW_THREADS
        run(&plan, max_threads);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&destinations);
    PyBuffer_Release(&sources);
    PyBuffer_Release(&sizes);
    if (!valid) return PyErr_Format(PyExc_ValueError, "expected three int64 arrays of one length");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"copy", copy, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_copier",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__copier(void) {
    stream_lines = choose_stream();
    return PyModuleDef_Init(&definition);
}
