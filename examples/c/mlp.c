// Runs one MLP block of a Llama-like bundle, down(silu(gate(x)) * up(x)), and prints each token's output on a line.
//
//   mlp BUNDLE model.layers.0.mlp [GPU_INDEX]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <welter/welter.h>

enum { TOKENS = 3, NAME_BYTES = 512 };

static void fail(const char* message) {
  fprintf(stderr, "mlp: %s\n", message);
  exit(1);
}

static void check(welter_status status) {
  if (status != WELTER_OK) fail(welter_last_error());
}

static welter_bf16 to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (welter_bf16)(bits >> 16);
}

static float to_float(welter_bf16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

static welter_buffer* allocate(size_t bytes, int32_t device) {
  welter_buffer* buffer;
  check(welter_buffer_create(bytes, device, &buffer));
  return buffer;
}

int main(int argc, char** argv) {
  welter_queue queue = {.device = WELTER_CPU};
  if (argc < 3 || argc > 4 || (argc == 4 && sscanf(argv[3], "%d", &queue.device) != 1)) {
    fputs("usage: mlp BUNDLE BLOCK [GPU_INDEX]\n", stderr);
    return 2;
  }

  // Gate and up become one matrix, whose product applies the activation too.
  char gate_name[NAME_BYTES], up_name[NAME_BYTES], down_name[NAME_BYTES];
  snprintf(gate_name, NAME_BYTES, "%s.gate_proj.weight", argv[2]);
  snprintf(up_name, NAME_BYTES, "%s.up_proj.weight", argv[2]);
  snprintf(down_name, NAME_BYTES, "%s.down_proj.weight", argv[2]);
  const char* names[] = {gate_name, up_name, down_name};
  welter_bundle* bundle;
  welter_matrix *gate_up, *down;
  check(welter_bundle_open(argv[1], &bundle));
  check(welter_matrix_load(bundle, &(welter_source){names, 2, WELTER_SWIGLU}, WELTER_PALETTE, NULL, &queue, &gate_up));
  check(welter_matrix_load(bundle, &(welter_source){names + 2, 1, WELTER_LINEAR}, WELTER_HUFFMAN, NULL, &queue, &down));
  welter_bundle_close(bundle);

  welter_matrix_info first, second;
  check(welter_matrix_describe(gate_up, &first));
  check(welter_matrix_describe(down, &second));
  if (second.in_features != first.out_features || second.out_features != first.in_features) {
    fail("the projections' shapes do not make an MLP");
  }

  // An engine would pass its own memory, and its own stream in the queue.
  const size_t width = (size_t)first.in_features, bytes = TOKENS * width * sizeof(welter_bf16);
  welter_buffer* host = allocate(bytes, WELTER_CPU);
  welter_buffer* hidden = allocate(bytes, queue.device);
  welter_buffer* inner = allocate(TOKENS * (size_t)first.out_features * sizeof(welter_bf16), queue.device);
  const welter_product widen = {.x = welter_buffer_data(hidden), .y = welter_buffer_data(inner), .tokens = TOKENS};
  const welter_product narrow = {.x = welter_buffer_data(inner), .y = welter_buffer_data(hidden), .tokens = TOKENS};
  size_t widen_bytes, narrow_bytes;
  check(welter_workspace_bytes(gate_up, &widen, &widen_bytes));
  check(welter_workspace_bytes(down, &narrow, &narrow_bytes));
  const size_t workspace_bytes = widen_bytes > narrow_bytes ? widen_bytes : narrow_bytes;
  welter_buffer* workspace = allocate(workspace_bytes, queue.device);

  welter_bf16* values = welter_buffer_data(host);
  for (size_t i = 0; i < TOKENS * width; ++i) values[i] = to_bf16((float)(i % 17) / 8 - 1);
  check(welter_copy(welter_buffer_data(hidden), values, bytes, &queue));
  check(welter_multiply(gate_up, &widen, welter_buffer_data(workspace), workspace_bytes, &queue));
  check(welter_multiply(down, &narrow, welter_buffer_data(workspace), workspace_bytes, &queue));
  check(welter_copy(values, welter_buffer_data(hidden), bytes, &queue));
  for (size_t i = 0; i < TOKENS * width; ++i) printf("%g%c", to_float(values[i]), (i + 1) % width ? ' ' : '\n');

  welter_buffer_destroy(workspace);
  welter_buffer_destroy(inner);
  welter_buffer_destroy(hidden);
  welter_buffer_destroy(host);
  welter_matrix_destroy(down);
  welter_matrix_destroy(gate_up);
  return 0;
}
