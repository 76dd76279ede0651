/* PagedMemory.plan in one pass: plan(groups, num_blocks, block_ids, extents, *span).
 *
 * It returns three columns of int64 (in the blocks, in the span, sizes), or None for input that
 * is wrong in any way. The regions in `groups` have been checked; nothing else has. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>

enum { MAX_GROUPS = 255, ADDRESSES = 0, STRIDES, LENGTHS, BLOCK_IDS, ARRAYS };

struct walk {
    int64_t address, size_bytes, slice_bytes; /* the span */
    const int64_t *extent, *extents_end;      /* the next (offset, size) */
    int64_t offset, left_bytes;               /* what remains of the last one */
    int64_t count, rows, *columns;            /* without columns, the walk only counts */
};

static int pair(struct walk *walk, int64_t address, int64_t size) {
    while (size) {
        if (!walk->left_bytes) {
            if (walk->extent == walk->extents_end) return 0;
            walk->offset = *walk->extent++, walk->left_bytes = *walk->extent++;
            if (walk->offset < 0 || walk->left_bytes <= 0) return 0;
            if (walk->left_bytes > walk->size_bytes - walk->offset) return 0;
        }
        int64_t piece = size < walk->left_bytes ? size : walk->left_bytes;
        if (walk->slice_bytes) {
            int64_t to_edge = walk->slice_bytes - walk->offset % walk->slice_bytes;
            if (to_edge < piece) piece = to_edge;
        }
        if (walk->columns) {
            if (walk->count == walk->rows) return 0;
            walk->columns[walk->count] = address;
            walk->columns[walk->rows + walk->count] = walk->address + walk->offset;
            walk->columns[2 * walk->rows + walk->count] = piece;
        }
        walk->count++, walk->offset += piece, walk->left_bytes -= piece;
        address += piece, size -= piece;
    }
    return 1;
}

static int walk_group(struct walk *walk, const Py_buffer *group, int64_t num_blocks) {
    const int64_t *addresses = group[ADDRESSES].buf, *strides = group[STRIDES].buf;
    const int64_t *lengths = group[LENGTHS].buf, *ids = group[BLOCK_IDS].buf;
    int64_t regions = group[LENGTHS].len / 8, blocks = group[BLOCK_IDS].len / 8;
    int blocks_touch = regions == 1 && lengths[0] == strides[0];
    for (int64_t i = 0, run; i < blocks; i += run) {
        if (ids[i] < 0 || ids[i] >= num_blocks) return 0;
        for (run = 1; blocks_touch && i + run < blocks && ids[i] + run < num_blocks; run++)
            if (ids[i + run] != ids[i] + run) break;
        for (int64_t r = 0; r < regions; r++)
            if (!pair(walk, addresses[r] + ids[i] * strides[r], run * lengths[r])) return 0;
    }
    return 1;
}

static int walk_all(struct walk *walk, const Py_buffer *arrays, int groups, int64_t num_blocks) {
    for (int group = 0; group < groups; group++)
        if (!walk_group(walk, arrays + group * ARRAYS, num_blocks)) return 0;
    return !walk->left_bytes && walk->extent == walk->extents_end;
}

static int open_array(Py_buffer *array, PyObject *groups, PyObject *block_ids, int number) {
    int group = number / ARRAYS, kind = number % ARRAYS;
    PyObject *owner = kind == BLOCK_IDS ? block_ids : PyTuple_GetItem(groups, group);
    PyObject *item = PySequence_GetItem(owner, kind == BLOCK_IDS ? group : kind);
    int opened = item && PyObject_GetBuffer(item, array, PyBUF_ND) == 0;
    Py_XDECREF(item);
    if (opened && array->itemsize != 8) PyBuffer_Release(array), opened = 0;
    return opened;
}

static PyObject *plan(PyObject *module, PyObject *arguments) {
    PyObject *groups, *block_ids, *extents, *columns = NULL;
    long long num_blocks, address, size_bytes, slice_bytes;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "O!LOSLLL", &PyTuple_Type, &groups, &num_blocks, &block_ids,
                          &extents, &address, &size_bytes, &slice_bytes))
        return NULL;
    Py_ssize_t count = PyTuple_Size(groups), extents_bytes = PyBytes_Size(extents);
    int valid = count <= MAX_GROUPS && count == PySequence_Size(block_ids) && extents_bytes % 16 == 0;
    int opened = 0;
    Py_buffer *arrays = valid ? PyMem_Malloc(count * ARRAYS * sizeof *arrays) : NULL;
    while (arrays && opened < count * ARRAYS && open_array(arrays + opened, groups, block_ids, opened))
        opened++;
    if (arrays && opened == count * ARRAYS) {
        const int64_t *first = (const int64_t *)PyBytes_AsString(extents);
        struct walk counting = {address, size_bytes, slice_bytes, first, first + extents_bytes / 8};
        struct walk filling = counting;
        if (walk_all(&counting, arrays, count, num_blocks))
            columns = PyBytes_FromStringAndSize(NULL, 3 * 8 * counting.count);
        if (columns) {
            filling.rows = counting.count, filling.columns = (int64_t *)PyBytes_AsString(columns);
            if (!walk_all(&filling, arrays, count, num_blocks)) Py_CLEAR(columns);
        }
    }
    while (opened) PyBuffer_Release(arrays + --opened);
    PyMem_Free(arrays);
    PyErr_Clear();
    return columns ? columns : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"plan", plan, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_planner",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__planner(void) { return PyModuleDef_Init(&definition); }
