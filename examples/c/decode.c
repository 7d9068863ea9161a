/* Writes three tokens into a paged fp8 cache, and attends them. On a GPU, only the devices and a stream differ. */
#include <latentkv/latentkv.h>
#include <stdio.h>

enum { PAGES = 4, PAGE_SIZE = 2, TOKENS = 3, HEADS = 16, LATENT = 512, ROW = LATENT + 64 };

static uint8_t pool[PAGES][PAGE_SIZE][ROW];
static float kv[TOKENS][ROW];
static float q[1][HEADS][ROW]; /* zeros: every token gets the same weight */
static float out[1][HEADS][LATENT];

int main(void) {
  int32_t block_table[1][2] = {{3, 1}};
  int32_t slots[TOKENS] = {3 * PAGE_SIZE, 3 * PAGE_SIZE + 1, 1 * PAGE_SIZE};
  int32_t length = TOKENS;
  for (int token = 0; token < TOKENS; ++token) kv[token][0] = (float)(token + 1);

  /* A tensor is its address, device, dtype, number of axes, shape, and strides in elements. */
  const lkv_device cpu = {LKV_DEVICE_CPU, 0};
  const lkv_cache cache = {
      .struct_size = sizeof cache,
      .data = {pool, cpu, LKV_FLOAT8_E4M3, 3, {PAGES, PAGE_SIZE, ROW}, {sizeof pool[0], ROW, 1}},
      .scale_value = 0.5F,
  };
  const lkv_append_args append = {
      .struct_size = sizeof append,
      .cache = &cache,
      .kv = {kv, cpu, LKV_FLOAT32, 2, {TOKENS, ROW}, {ROW, 1}},
      .slots = {slots, cpu, LKV_INT32, 1, {TOKENS}, {1}},
  };
  const lkv_decode_args decode = {
      .struct_size = sizeof decode,
      .cache = &cache,
      .q = {q, cpu, LKV_FLOAT32, 3, {1, HEADS, ROW}, {(int64_t)HEADS * ROW, ROW, 1}},
      .out = {out, cpu, LKV_FLOAT32, 3, {1, HEADS, LATENT}, {(int64_t)HEADS * LATENT, LATENT, 1}},
      .block_table = {block_table, cpu, LKV_INT32, 2, {1, 2}, {2, 1}},
      .seq_lens = {&length, cpu, LKV_INT32, 1, {1}, {1}},
      .sm_scale = 0.1352F,
  };
  if (lkv_append(&append) != LKV_OK || lkv_decode(&decode) != LKV_OK) {
    fprintf(stderr, "%s\n", lkv_last_error());
    return 1;
  }

  printf("latentkv %s: the mean of 1, 2 and 3 is %g\n", lkv_version(), out[0][0][0]);
  return out[0][0][0] > 1.999F && out[0][0][0] < 2.001F ? 0 : 1;
}
