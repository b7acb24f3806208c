// Stands in for hipDNN and HIP. It checks the call protocol, and computes float32 graphs with plain loops.
// A breach of the protocol is counted in `violations`. Device addresses are mapped so that the host cannot touch them.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS, NOT_INITIALIZED, BAD_PARAM, NOT_FINALIZED = 4, NOT_SUPPORTED = 8, EXECUTION_FAILED = 13 };
enum { ENGINECFG = 2, ENGINEHEUR, PLAN, GRAPH = 10, PACK, TENSOR = 14, CONVOLUTION, POINTWISE = 18, MATMUL = 22 };
enum { HANDLE, DATA_TYPE, BOOLEAN, INT64, VOID_PTR = 6, HEUR_MODE, DESCRIPTOR = 13, CONV_MODE = 24, POINTWISE_MODE };
enum { ADD = 2, GELU_APPROX_TANH_FWD = 19, GELU_FWD = 21, RELU_FWD = 34, SIGMOID_FWD = 37, TANH_FWD = 47 };
enum { MAX_ITEMS = 8, MAX_LIVE = 4096, ANY = -1 };

// The tests read the first row and set the second.
int violations, live_descriptors, live_allocations, uploads, downloads, executions, plans;
int most_operations = 99, failing_execution, failing_allocation;
char last_violation[256];

static __thread char last_error[256];
static int the_handle;
static bool is_executing;

static int fail(int status, const char *message) {
  snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

#define REQUIRE(condition, status)                                  \
  if (!(condition)) {                                               \
    violations++;                                                   \
    snprintf(last_violation, sizeof last_violation, #condition);    \
    return fail(status, #condition);                                \
  }

// HIP

static struct { char *device, *host; size_t size; } allocations[MAX_LIVE];

static void *on_host(const void *address, size_t size) {
  for (int n = 0; n < MAX_LIVE; n++) {
    const char *start = allocations[n].device, *at = address;
    if (start && at >= start && at + size <= start + allocations[n].size) return allocations[n].host + (at - start);
  }
  return NULL;
}

int hipMalloc(void **address, size_t size) {
  if (failing_allocation) return 2;
  int n = 0;
  while (allocations[n].device) n++;
  allocations[n].host = memset(malloc(size), 0xFF, size);  // NaN, until it is written
  allocations[n].size = size;
  *address = allocations[n].device = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  live_allocations++;
  return 0;
}

int hipFree(void *address) {
  int n = 0;
  while (n < MAX_LIVE && allocations[n].device != address) n++;
  REQUIRE(address && n < MAX_LIVE, 1);
  allocations[n].device = NULL;
  munmap(address, allocations[n].size);
  free(allocations[n].host);
  live_allocations--;
  return 0;
}

int hipMemcpy(void *to, const void *from, size_t size, int kind) {
  REQUIRE(kind == 1 || kind == 2, 1);
  void *device = on_host(kind == 1 ? to : from, size);
  REQUIRE(device && !on_host(kind == 1 ? from : to, 1), 1);
  memcpy(kind == 1 ? device : to, kind == 1 ? from : device, size);
  kind == 1 ? uploads++ : downloads++;
  return 0;
}

int hipGetDevice(int *device) { return *device = 0; }
int hipSetDevice(int device) { REQUIRE(device == 0, 101); return 0; }
const char *hipGetErrorString(int status) { return status == 2 ? "out of memory" : "invalid argument"; }

// Descriptors

static const struct { int kind, name, type, count; bool is_optional; } schema[] = {
    {ENGINEHEUR, 100, HEUR_MODE, 1}, {ENGINEHEUR, 101, DESCRIPTOR, 1}, {PLAN, 301, DESCRIPTOR, 1},
    {GRAPH, 600, HANDLE, 1}, {GRAPH, 601, DESCRIPTOR, ANY}, {GRAPH, 604, DATA_TYPE, 1}, {GRAPH, 605, DATA_TYPE, 1},
    {GRAPH, 606, DATA_TYPE, 1}, {PACK, 700, INT64, ANY}, {PACK, 701, VOID_PTR, ANY}, {PACK, 703, VOID_PTR, 1},
    {TENSOR, 1300, INT64, 1}, {TENSOR, 1302, DATA_TYPE, 1}, {TENSOR, 1303, INT64, ANY}, {TENSOR, 1304, INT64, ANY},
    {TENSOR, 1305, BOOLEAN, 1}, {CONVOLUTION, 1400, DESCRIPTOR, 1}, {CONVOLUTION, 1401, DESCRIPTOR, 1},
    {CONVOLUTION, 1402, DESCRIPTOR, 1}, {CONVOLUTION, 1500, DATA_TYPE, 1}, {CONVOLUTION, 1501, CONV_MODE, 1},
    {CONVOLUTION, 1502, INT64, ANY}, {CONVOLUTION, 1503, INT64, ANY}, {CONVOLUTION, 1504, INT64, ANY},
    {CONVOLUTION, 1505, INT64, ANY}, {POINTWISE, 2200, DESCRIPTOR, 1}, {POINTWISE, 2201, DESCRIPTOR, 1},
    {POINTWISE, 2202, DESCRIPTOR, 1, true}, {POINTWISE, 2300, POINTWISE_MODE, 1}, {POINTWISE, 2307, DATA_TYPE, 1},
    {MATMUL, 2500, DESCRIPTOR, 1}, {MATMUL, 2501, DESCRIPTOR, 1}, {MATMUL, 2502, DESCRIPTOR, 1},
    {MATMUL, 2503, DATA_TYPE, 1},
};
enum { ATTRIBUTES = sizeof schema / sizeof *schema };

typedef struct { int count; int64_t items[MAX_ITEMS]; } Attribute;
typedef struct Descriptor {
  int kind, engine;
  bool is_live, is_final;
  struct Descriptor *graph;  // of an engine configuration
  Attribute attributes[ATTRIBUTES];
  float *data;  // of a tensor, during an execution
} Descriptor;

static int row_of(int kind, int name) {
  for (int row = 0; row < ATTRIBUTES; row++)
    if (schema[row].kind == kind && schema[row].name == name) return row;
  return -1;
}

static Attribute *get(Descriptor *d, int name) { return &d->attributes[row_of(d->kind, name)]; }
static int64_t *items(Descriptor *d, int name) { return get(d, name)->items; }
static Descriptor *child(Descriptor *d, int name) { return (Descriptor *)items(d, name)[0]; }
static int rank(Descriptor *tensor) { return get(tensor, 1303)->count; }
static int64_t *shape(Descriptor *tensor) { return items(tensor, 1303); }
static bool is_virtual(Descriptor *tensor) { return items(tensor, 1305)[0]; }
static Descriptor *result(Descriptor *op) { return child(op, op->kind == MATMUL ? 2502 : op->kind == POINTWISE ? 2201 : 1402); }

static Descriptor *operand(Descriptor *op, int n) {
  return child(op, op->kind == MATMUL ? 2500 + n : op->kind == POINTWISE ? 2200 + 2 * n : 1401 - n);
}

static int64_t elements(Descriptor *tensor) {
  int64_t count = 1;
  for (int d = 0; d < rank(tensor); d++) count *= shape(tensor)[d];
  return count;
}

static int64_t workspace_size(Descriptor *graph) {
  int64_t size = 0;
  for (int n = 0; n < get(graph, 601)->count; n++) {
    Descriptor *tensor = result((Descriptor *)items(graph, 601)[n]);
    size += is_virtual(tensor) ? 4 * elements(tensor) : 0;
  }
  return size;
}

int hipdnnCreate(void **handle) { *handle = &the_handle; return SUCCESS; }
int hipdnnDestroy(void *handle) { REQUIRE(handle == &the_handle, BAD_PARAM); return SUCCESS; }
void hipdnnGetLastErrorString(char *message, size_t size) { snprintf(message, size, "%s", last_error); }

const char *hipdnnGetErrorString(int status) {
  return status == NOT_SUPPORTED ? "HIPDNN_STATUS_NOT_SUPPORTED"
         : status == EXECUTION_FAILED ? "HIPDNN_STATUS_EXECUTION_FAILED" : "HIPDNN_STATUS_BAD_PARAM";
}

int hipdnnBackendCreateDescriptor(int kind, Descriptor **d) {
  bool is_known = kind == ENGINECFG;
  for (int row = 0; row < ATTRIBUTES; row++) is_known |= schema[row].kind == kind;
  REQUIRE(d && is_known, NOT_SUPPORTED);
  *d = calloc(1, sizeof **d);  // never freed, so that a use after destruction is seen
  (*d)->kind = kind, (*d)->is_live = true;
  __atomic_add_fetch(&live_descriptors, 1, __ATOMIC_SEQ_CST);
  return SUCCESS;
}

int hipdnnBackendDestroyDescriptor(Descriptor *d) {
  REQUIRE(d && d->is_live, BAD_PARAM);
  d->is_live = false;
  __atomic_sub_fetch(&live_descriptors, 1, __ATOMIC_SEQ_CST);
  return SUCCESS;
}

int hipdnnBackendSetAttribute(Descriptor *d, int name, int type, int64_t count, const void *data) {
  REQUIRE(d && d->is_live && data, BAD_PARAM);
  REQUIRE(!d->is_final, NOT_INITIALIZED);
  int row = row_of(d->kind, name);
  REQUIRE(row >= 0 && type == schema[row].type, BAD_PARAM);
  REQUIRE(count >= 1 && count <= MAX_ITEMS && (schema[row].count == ANY || count == 1), BAD_PARAM);
  bool is_wide = type == HANDLE || type == INT64 || type == VOID_PTR || type == DESCRIPTOR;
  for (int n = 0; n < count; n++) {
    int64_t item = is_wide ? ((int64_t *)data)[n] : type == BOOLEAN ? ((bool *)data)[n] : ((int *)data)[n];
    REQUIRE(type != DESCRIPTOR || (item && ((Descriptor *)item)->is_live && ((Descriptor *)item)->is_final), NOT_FINALIZED);
    d->attributes[row].items[n] = item;
  }
  d->attributes[row].count = count;
  return SUCCESS;
}

static int check_operation(Descriptor *op) {
  Descriptor *a = operand(op, 0), *b = operand(op, 1), *y = result(op);
  int r = rank(y);
  REQUIRE(a->kind == TENSOR && y->kind == TENSOR && rank(a) == r && (!b || (b->kind == TENSOR && rank(b) == r)), BAD_PARAM);
  if (op->kind == CONVOLUTION) {
    REQUIRE(items(op, 1501)[0] == 1 && shape(a)[0] == shape(y)[0] && shape(b)[0] == shape(y)[1], BAD_PARAM);
    REQUIRE(shape(a)[1] % shape(b)[1] == 0, BAD_PARAM);
    for (int name = 1502; name <= 1505; name++) REQUIRE(get(op, name)->count == r - 2, BAD_PARAM);
    for (int d = 0; d < r - 2; d++) {
      int64_t padded = shape(a)[d + 2] + items(op, 1504)[d] + items(op, 1505)[d];
      int64_t span = (shape(b)[d + 2] - 1) * items(op, 1502)[d] + 1;
      REQUIRE(shape(y)[d + 2] == (padded - span) / items(op, 1503)[d] + 1, BAD_PARAM);
    }
    return SUCCESS;
  }
  if (op->kind == MATMUL) {
    REQUIRE(r >= 2 && shape(a)[r - 1] == shape(b)[r - 2], BAD_PARAM);
    REQUIRE(shape(y)[r - 2] == shape(a)[r - 2] && shape(y)[r - 1] == shape(b)[r - 1], BAD_PARAM);
  } else {
    REQUIRE((items(op, 2300)[0] == ADD) == (b != NULL), BAD_PARAM);
  }
  for (int d = 0; d < r - 2 * (op->kind == MATMUL); d++)
    for (int n = 0; n < 1 + !!b; n++) REQUIRE(shape(operand(op, n))[d] == 1 || shape(operand(op, n))[d] == shape(y)[d], BAD_PARAM);
  return SUCCESS;
}

// In order, with distinct ids, and with every virtual tensor written before it is read.
static int check_graph(Descriptor *graph) {
  REQUIRE(items(graph, 600)[0] == (int64_t)&the_handle, BAD_PARAM);
  Descriptor *seen[3 * MAX_ITEMS];
  int count = 0;
  for (int n = 0; n < get(graph, 601)->count; n++) {
    Descriptor *op = (Descriptor *)items(graph, 601)[n];
    REQUIRE(op->kind == CONVOLUTION || op->kind == POINTWISE || op->kind == MATMUL, BAD_PARAM);
    Descriptor *tensors[] = {operand(op, 0), operand(op, 1), result(op)};
    for (int t = 0; t < 3; t++) {
      bool is_seen = !tensors[t];
      for (int s = 0; s < count && tensors[t]; s++) {
        is_seen |= seen[s] == tensors[t];
        REQUIRE(seen[s] == tensors[t] || items(seen[s], 1300)[0] != items(tensors[t], 1300)[0], BAD_PARAM);
      }
      REQUIRE(t == 2 ? !is_seen : is_seen || !is_virtual(tensors[t]), BAD_PARAM);
      if (!is_seen) seen[count++] = tensors[t];
    }
  }
  REQUIRE(!is_virtual(seen[count - 1]), BAD_PARAM);
  return SUCCESS;
}

int hipdnnBackendFinalize(Descriptor *d) {
  REQUIRE(d && d->is_live && !d->is_final, BAD_PARAM);
  for (int row = 0; row < ATTRIBUTES; row++)
    REQUIRE(schema[row].kind != d->kind || schema[row].is_optional || d->attributes[row].count, BAD_PARAM);
  int status = SUCCESS;
  if (d->kind == TENSOR) {
    REQUIRE(get(d, 1304)->count == rank(d), BAD_PARAM);
    for (int n = 0; n < rank(d); n++) REQUIRE(shape(d)[n] > 0 && items(d, 1304)[n] > 0, BAD_PARAM);
  } else if (d->kind == GRAPH) {
    status = check_graph(d);
  } else if (d->kind == ENGINEHEUR) {
    REQUIRE(items(d, 100)[0] == 0 && child(d, 101)->kind == GRAPH, BAD_PARAM);
  } else if (d->kind == ENGINECFG) {
    REQUIRE(d->graph, BAD_PARAM);
  } else if (d->kind == PLAN) {
    REQUIRE(child(d, 301)->kind == ENGINECFG, BAD_PARAM);
    // The engine that the heuristic ranks first cannot build a plan, as happens with real ones.
    if (child(d, 301)->engine == 0) return fail(NOT_SUPPORTED, "this engine found no kernel");
    plans++;
  } else if (d->kind == PACK) {
    REQUIRE(get(d, 700)->count == get(d, 701)->count, BAD_PARAM);
  } else {
    status = check_operation(d);
  }
  d->is_final = status == SUCCESS;
  return status;
}

int hipdnnBackendGetAttribute(Descriptor *d, int name, int type, int64_t room, int64_t *count, void *data) {
  REQUIRE(d && d->is_live && d->is_final, NOT_INITIALIZED);
  if (d->kind == PLAN) {
    REQUIRE(name == 302 && type == INT64 && room == 1 && data, BAD_PARAM);
    *(int64_t *)data = workspace_size(child(d, 301)->graph);
    if (count) *count = 1;
    return SUCCESS;
  }
  REQUIRE(d->kind == ENGINEHEUR && name == 102 && type == DESCRIPTOR && count && (room == 0 || data), BAD_PARAM);
  Descriptor *graph = child(d, 101);
  *count = items(graph, 606)[0] == 0 && get(graph, 601)->count <= most_operations ? 2 : 0;
  for (int n = 0; n < room && n < *count; n++) {
    Descriptor *config = ((Descriptor **)data)[n];
    REQUIRE(config && config->is_live && config->kind == ENGINECFG && !config->is_final, BAD_PARAM);
    config->graph = graph, config->engine = n;
  }
  return SUCCESS;
}

// Execution

static float *at(Descriptor *tensor, const int64_t *index) {
  float *element = tensor->data;
  for (int d = 0; d < rank(tensor); d++) element += shape(tensor)[d] == 1 ? 0 : index[d] * items(tensor, 1304)[d];
  return element;
}

static bool advance(int64_t *index, const int64_t *sizes, int first, int end) {
  for (int d = end - 1; d >= first; d--) {
    if (++index[d] < sizes[d]) return true;
    index[d] = 0;
  }
  return false;
}

static double element_of(Descriptor *op, const int64_t *index) {
  Descriptor *a = operand(op, 0), *b = operand(op, 1);
  int r = rank(a);
  int64_t i[MAX_ITEMS], j[MAX_ITEMS] = {index[1]};
  double sum = 0;
  memcpy(i, index, sizeof i);
  if (op->kind == MATMUL) {
    memcpy(j, index, sizeof j);
    for (int64_t k = 0; k < shape(a)[r - 1]; k++) i[r - 1] = j[r - 2] = k, sum += *at(a, i) * *at(b, j);
    return sum;
  }
  if (op->kind == CONVOLUTION) {
    int64_t groups = shape(a)[1] / shape(b)[1], group = index[1] / (shape(b)[0] / groups);
    do {
      bool is_inside = true;
      i[1] = group * shape(b)[1] + j[1];
      for (int d = 2; d < r; d++) {
        i[d] = index[d] * items(op, 1503)[d - 2] + j[d] * items(op, 1502)[d - 2] - items(op, 1505)[d - 2];
        is_inside &= i[d] >= 0 && i[d] < shape(a)[d];
      }
      if (is_inside) sum += *at(a, i) * *at(b, j);
    } while (advance(j, shape(b), 1, r));
    return sum;
  }
  double x = *at(a, index);
  switch (items(op, 2300)[0]) {
    case ADD: return x + *at(b, index);
    case RELU_FWD: return x < 0 ? 0 : x;
    case GELU_FWD: return x * (1 + erf(x / sqrt(2))) / 2;
    case GELU_APPROX_TANH_FWD: return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case SIGMOID_FWD: return 1 / (1 + exp(-x));
    case TANH_FWD: return tanh(x);
    default: return NAN;
  }
}

static int bind(Descriptor *tensor, Descriptor *pack) {
  int n = 0;
  while (n < get(pack, 700)->count && items(pack, 700)[n] != items(tensor, 1300)[0]) n++;
  REQUIRE(n < get(pack, 700)->count && items(pack, 701)[n] % 256 == 0, BAD_PARAM);
  int64_t span = 1;
  for (int d = 0; d < rank(tensor); d++) span += (shape(tensor)[d] - 1) * items(tensor, 1304)[d];
  tensor->data = on_host((void *)items(pack, 701)[n], 4 * span);
  REQUIRE(tensor->data, BAD_PARAM);
  return SUCCESS;
}

static int execute(Descriptor *graph, Descriptor *pack) {
  float *workspace = on_host((void *)items(pack, 703)[0], workspace_size(graph));
  REQUIRE(workspace || !workspace_size(graph), BAD_PARAM);
  for (int n = 0; n < get(graph, 601)->count; n++) {
    Descriptor *op = (Descriptor *)items(graph, 601)[n], *y = result(op);
    Descriptor *tensors[] = {operand(op, 0), operand(op, 1), y};
    if (is_virtual(y)) y->data = workspace, workspace += elements(y);
    for (int t = 0; t < 3; t++)
      if (tensors[t] && !is_virtual(tensors[t]) && bind(tensors[t], pack)) return BAD_PARAM;
    for (int t = 0; t < 2 && tensors[t]; t++)
      REQUIRE(tensors[t]->data + elements(tensors[t]) <= y->data || y->data + elements(y) <= tensors[t]->data, BAD_PARAM);
    int64_t index[MAX_ITEMS] = {0};
    do *at(y, index) = element_of(op, index);
    while (advance(index, shape(y), 0, rank(y)));
  }
  return SUCCESS;
}

int hipdnnBackendExecute(void *handle, Descriptor *plan, Descriptor *pack) {
  REQUIRE(handle == &the_handle && plan && plan->is_live && plan->kind == PLAN && plan->is_final, BAD_PARAM);
  REQUIRE(pack && pack->is_live && pack->kind == PACK && pack->is_final, BAD_PARAM);
  if (++executions == failing_execution) return fail(EXECUTION_FAILED, "the GPU fell off the bus");
  REQUIRE(!__atomic_exchange_n(&is_executing, true, __ATOMIC_SEQ_CST), BAD_PARAM);
  int status = execute(child(plan, 301)->graph, pack);
  is_executing = false;
  return status;
}
