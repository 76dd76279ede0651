/* The host copier: start(helpers), job = submit(destinations, sources, sizes, shared), wait(job).
 *
 * The three are equally long arrays of int64. The caller has checked every range. Helpers, which
 * the whole process shares, take the jobs in order, and a thread that waits works on its own. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    LINE_BYTES = 64,
    MIN_STREAM_BYTES = 512,  /* below this, the unaligned ends dominate */
    SHARE_BYTES = 256 << 10, /* what a thread claims at a time */
    SHARES_PER_OFFER = 4,
};

typedef void (*copy_lines_fn)(char *to, const char *from, size_t lines);
static copy_lines_fn stream_lines; /* NULL where the processor has no streaming stores */

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2"))) static void stream_avx2(char *to, const char *from, size_t lines) {
    for (size_t i = 0; i < lines * (LINE_BYTES / sizeof(__m256i)); i++)
        _mm256_stream_si256((__m256i *)to + i, _mm256_loadu_si256((const __m256i *)from + i));
}

static void stream_sse2(char *to, const char *from, size_t lines) {
    for (size_t i = 0; i < lines * (LINE_BYTES / sizeof(__m128i)); i++)
        _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
}

static copy_lines_fn choose_stream(void) {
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

struct job {
    struct job *next;
    _Atomic int64_t claimed_bytes;
    int64_t total_bytes;
    int helpers;     /* at work on it */
    int ended;
    int64_t count;
    int64_t plan[]; /* destinations, sources, sizes */
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t job_came, helper_left;
    struct job *jobs; /* those that may have shares left, oldest first */
    int helpers;
} crew;

/* Also after a fork, which leaves the helpers behind. */
static void reset_crew(void) {
    pthread_mutex_init(&crew.lock, NULL);
    pthread_cond_init(&crew.job_came, NULL);
    pthread_cond_init(&crew.helper_left, NULL);
    crew.jobs = NULL, crew.helpers = 0;
}

/* Threads claim shares of the byte stream, so one that is descheduled holds up only its share. */
static void work(struct job *job) {
    const int64_t *destinations = job->plan, *sources = destinations + job->count;
    const int64_t *sizes = sources + job->count;
    int64_t piece = 0, piece_start = 0, at, shares = 0;
    while ((at = atomic_fetch_add(&job->claimed_bytes, SHARE_BYTES)) < job->total_bytes) {
        int64_t share_end = at + SHARE_BYTES;
        while (piece < job->count && at < share_end) {
            int64_t piece_end = piece_start + sizes[piece];
            if (at >= piece_end) {
                piece++, piece_start = piece_end;
                continue;
            }
            int64_t end = piece_end < share_end ? piece_end : share_end;
            int64_t from = sources[piece] + (at - piece_start);
            copy_piece((char *)(intptr_t)destinations[piece] + (at - piece_start),
                       (const char *)(intptr_t)from, (size_t)(end - at));
            at = end;
        }
        if (++shares % SHARES_PER_OFFER == 0) offer_core();
    }
    fence();
}

/* The link that points at a job, or else the last one. The lock is held. */
static struct job **link_to(struct job *job) {
    struct job **link = &crew.jobs;
    while (*link && *link != job) link = &(*link)->next;
    return link;
}

static void unlist(struct job *job) {
    struct job **link = link_to(job);
    if (*link) *link = job->next;
}

static void *help(void *unused) {
    pthread_mutex_lock(&crew.lock);
    for (;;) {
        while (!crew.jobs) pthread_cond_wait(&crew.job_came, &crew.lock);
        struct job *job = crew.jobs;
        job->helpers++;
        pthread_mutex_unlock(&crew.lock);
        work(job);
        pthread_mutex_lock(&crew.lock);
        unlist(job);
        if (!--job->helpers) pthread_cond_broadcast(&crew.helper_left);
    }
    return unused;
}

static void finish(struct job *job) {
    if (job->ended) return;
    job->ended = 1;
    if (job->total_bytes <= SHARE_BYTES) { /* sooner done than the GIL is had back */
        work(job);
        return;
    }
    Py_BEGIN_ALLOW_THREADS
    work(job);
    pthread_mutex_lock(&crew.lock);
    unlist(job);
    while (job->helpers && crew.helpers) pthread_cond_wait(&crew.helper_left, &crew.lock);
    pthread_mutex_unlock(&crew.lock);
    Py_END_ALLOW_THREADS
}

static void discard(PyObject *capsule) {
    struct job *job = PyCapsule_GetPointer(capsule, "job");
    job->claimed_bytes = job->total_bytes; /* nobody waits, so the memory may be about to go */
    finish(job);
    free(job);
}

static PyObject *start(PyObject *module, PyObject *argument) {
    long wanted = PyLong_AsLong(argument);
    (void)module;
    if (PyErr_Occurred()) return NULL;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* a signal is for a thread that can act on it */
    pthread_t helper;
    pthread_mutex_lock(&crew.lock);
    while (crew.helpers < wanted && pthread_create(&helper, NULL, help, NULL) == 0)
        pthread_detach(helper), crew.helpers++;
    pthread_mutex_unlock(&crew.lock);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    Py_RETURN_NONE;
}

static PyObject *submit(PyObject *module, PyObject *arguments) {
    Py_buffer columns[3];
    int shared;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "y*y*y*p", columns, columns + 1, columns + 2, &shared))
        return NULL;
    Py_ssize_t length = columns[0].len, count = length / sizeof(int64_t);
    int valid = columns[1].len == length && columns[2].len == length && length % 8 == 0;
    struct job *job = valid ? malloc(sizeof *job + 3 * length) : NULL;
    if (job) *job = (struct job){.count = count};
    for (int i = 0; i < 3; i++) {
        if (job && count) memcpy(job->plan + i * count, columns[i].buf, length);
        PyBuffer_Release(columns + i);
    }
    if (!valid) return PyErr_Format(PyExc_ValueError, "expected three int64 arrays of one length");
    if (!job) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) job->total_bytes += job->plan[2 * count + i];
    PyObject *capsule = PyCapsule_New(job, "job", discard);
    if (!capsule) return free(job), NULL;
    if (shared && job->total_bytes > SHARE_BYTES) {
        pthread_mutex_lock(&crew.lock);
        *link_to(NULL) = job;
        pthread_mutex_unlock(&crew.lock);
        pthread_cond_broadcast(&crew.job_came);
    }
    return capsule;
}

static PyObject *wait_for(PyObject *module, PyObject *capsule) {
    struct job *job = PyCapsule_GetPointer(capsule, "job");
    (void)module;
    if (!job) return NULL;
    finish(job);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"start", start, METH_O, NULL},
                                {"submit", submit, METH_VARARGS, NULL},
                                {"wait", wait_for, METH_O, NULL},
                                {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_copier",
                                        .m_methods = methods};

static void set_up(void) {
    stream_lines = choose_stream();
    reset_crew();
    pthread_atfork(NULL, NULL, reset_crew);
}

PyMODINIT_FUNC PyInit__copier(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    return PyModuleDef_Init(&definition);
}
