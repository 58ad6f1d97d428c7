/* Attention and its gradients from plain C, checked against their definition.
 *
 *   python -m fmha build --dtype float32 --head-size 64 --no-dropout --c-library build/libfmha.so
 *   nvcc examples/c_interface.c -Ibuild -Lbuild -lfmha -o build/c_interface
 *   LD_LIBRARY_PATH=build build/c_interface
 */
#include <cuda_runtime_api.h>
#include <fmha.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 300, HEADS = 4, KV_HEADS = 2, DIM = 64 };
enum { Q_VALUES = ROWS * HEADS * DIM, KV_VALUES = ROWS * KV_HEADS * DIM };

static float q[Q_VALUES], k[KV_VALUES], v[KV_VALUES], grad_out[Q_VALUES];
static double out[Q_VALUES], grad_q[Q_VALUES], grad_k[KV_VALUES], grad_v[KV_VALUES];

/* The same rows serve as three packed sequences, and then as two padded batch entries. */
static const int32_t starts[] = {0, 170, 171, ROWS};
static const int lengths[] = {97, ROWS / 2};

static int packed_causal(int query, int key) {
  int sequence = 0;
  while (starts[sequence + 1] <= query) ++sequence;
  return starts[sequence] <= key && key <= query;
}

static int padded(int query, int key) {
  const int entry = query / (ROWS / 2);
  return key / (ROWS / 2) == entry && key % (ROWS / 2) < lengths[entry];
}

static void require(int succeeded, const char* message) {
  if (succeeded) return;
  fprintf(stderr, "failed: %s\n", message);
  exit(1);
}

static void check_cuda(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}

static void check_fmha(fmha_status status) { require(status == FMHA_OK, fmha_last_error()); }

/* A copy of `host` on the GPU, or just the room if it is null. */
static void* on_device(const void* host, size_t bytes) {
  void* device;
  check_cuda(cudaMalloc(&device, bytes));
  if (host) check_cuda(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice));
  return device;
}

static double dot(const float* a, const float* b) {
  double sum = 0;
  for (int d = 0; d < DIM; ++d) sum += (double)a[d] * b[d];
  return sum;
}

static void expect_row(int query, int head, int (*sees)(int, int)) {
  const double scale = 1 / sqrt(DIM);
  const int own = (query * HEADS + head) * DIM, first_key = head / (HEADS / KV_HEADS) * DIM;
  double weights[ROWS], total = 0, delta = 0;
  for (int key = 0; key < ROWS; ++key) {
    const int other = first_key + key * KV_HEADS * DIM;
    weights[key] = sees(query, key) ? exp(scale * dot(q + own, k + other)) : 0;
    total += weights[key];
    delta += weights[key] * dot(grad_out + own, v + other);
  }
  for (int key = 0; key < ROWS; ++key) {
    const int other = first_key + key * KV_HEADS * DIM;
    const double weight = weights[key] / total;
    const double grad_score = scale * weight * (dot(grad_out + own, v + other) - delta / total);
    for (int d = 0; d < DIM; ++d) {
      out[own + d] += weight * v[other + d];
      grad_q[own + d] += grad_score * k[other + d];
      grad_k[other + d] += grad_score * q[own + d];
      grad_v[other + d] += weight * grad_out[own + d];
    }
  }
}

/* Also zeroes `expected` for the next case. */
static void compare(const char* name, const void* device, double* expected, int count) {
  static float found[Q_VALUES];
  double worst = 0;
  check_cuda(cudaMemcpy(found, device, count * sizeof(float), cudaMemcpyDeviceToHost));
  for (int i = 0; i < count; ++i) {
    require(isfinite(found[i]), name);
    worst = fmax(worst, fabs(found[i] - expected[i]));
    expected[i] = 0;
  }
  printf("  %-6s differs by at most %.1e\n", name, worst);
  require(worst < 1e-5, name);
}

static void train(const char* title, fmha_args args, int (*sees)(int, int)) {
  /* The backward's workspace is the larger, so it serves both. */
  check_fmha(fmha_workspace_size(&args, FMHA_BACKWARD, &args.workspace_bytes));
  args.workspace = on_device(NULL, args.workspace_bytes);
  check_fmha(fmha_forward(&args, NULL));
  check_fmha(fmha_backward(&args, NULL));

  printf("%s, with %zu bytes of workspace\n", title, args.workspace_bytes);
  for (int row = 0; row < ROWS * HEADS; ++row) expect_row(row / HEADS, row % HEADS, sees);
  compare("out", args.out, out, Q_VALUES);
  compare("grad_q", args.grad_q, grad_q, Q_VALUES);
  compare("grad_k", args.grad_k, grad_k, KV_VALUES);
  compare("grad_v", args.grad_v, grad_v, KV_VALUES);
  check_cuda(cudaFree(args.workspace));
}

static void expect_refusal(fmha_args args, fmha_status status) {
  require(fmha_forward(&args, NULL) == status, "a bad call was not refused as it should be");
  printf("refused: %s\n", fmha_last_error());
}

static fmha_tensor random_tensor(float* host, int heads) {
  for (int i = 0; i < ROWS * heads * DIM; ++i) host[i] = 2.f * rand() / RAND_MAX - 1.f;
  const fmha_tensor tensor = {on_device(host, ROWS * heads * DIM * sizeof(float)),
                              ROWS / 2 * heads * DIM, heads * DIM, DIM};
  return tensor;
}

int main(void) {
  fmha_args common;
  memset(&common, 0, sizeof(common));
  common.version = FMHA_ARGS_VERSION;
  common.dtype = FMHA_FLOAT32;
  common.heads = HEADS;
  common.kv_heads = KV_HEADS;
  common.key_dim = common.value_dim = DIM;
  common.scale = 1 / sqrtf(DIM);
  common.q = random_tensor(q, HEADS);
  common.k = random_tensor(k, KV_HEADS);
  common.v = random_tensor(v, KV_HEADS);
  common.grad_out = random_tensor(grad_out, HEADS);
  common.out = on_device(NULL, sizeof(q));
  common.lse = (float*)on_device(NULL, ROWS * HEADS * sizeof(float));
  common.grad_q = on_device(NULL, sizeof(q));
  common.grad_k = on_device(NULL, sizeof(k));
  common.grad_v = on_device(NULL, sizeof(v));

  fmha_args packed = common;
  packed.batch = 1;
  packed.queries = packed.keys = ROWS;
  packed.sequences = 3;
  packed.query_starts = packed.key_starts = (int32_t*)on_device(starts, sizeof(starts));
  packed.band = FMHA_BAND_TOP_LEFT;
  packed.window_left = -1;
  packed.window_right = 0;
  train("Packed causal sequences", packed, packed_causal);

  /* One byte for each key of each entry; strides of 0 broadcast it over queries and heads. */
  uint8_t visible[ROWS];
  for (int key = 0; key < ROWS; ++key) visible[key] = (uint8_t)padded(key, key);
  fmha_args masked = common;
  masked.batch = 2;
  masked.queries = masked.keys = ROWS / 2;
  masked.mask.data = on_device(visible, sizeof(visible));
  masked.mask.batch_stride = ROWS / 2;
  train("A padding mask", masked, padded);

  fmha_args bad = packed;
  bad.k.data = NULL;
  expect_refusal(bad, FMHA_INVALID_ARGUMENT);
  bad = packed;
  bad.kv_heads = 3;
  expect_refusal(bad, FMHA_INVALID_ARGUMENT);
  bad = packed;
  bad.key_dim = 8192;
  expect_refusal(bad, FMHA_NOT_BUILT);
  puts("All correct.");
  return 0;
}
