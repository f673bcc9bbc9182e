/* Prints the back end and precision of a call, the reasons, the compiler's reports and the status. The arguments may
 * give its precision, tokens and flags. */
#include <anyattn/anyattn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char** arguments) {
  const int precision = count > 1 ? atoi(arguments[1]) : ANYATTN_PRECISION_INT8_FP8;
  const int tokens = count > 2 ? atoi(arguments[2]) : 8192, flags = count > 3 ? atoi(arguments[3]) : 0;
  const anyattn_tensor x = {NULL, ANYATTN_BFLOAT16, ANYATTN_DEVICE_CUDA, 0, {1, 4, tokens, 128}, {0, 0, 128, 1}};
  const anyattn_problem problem = {sizeof problem, x, x, x, .flags = flags, .precision = precision};
  const char* const precisions[] = {"exact", "int8", "int8_fp8"};
  anyattn_plan plan = {sizeof plan};
  const char* text = NULL;
  if (anyattn_explain(&problem, 0, &plan, &text) != ANYATTN_OK) return puts(anyattn_last_error());
  const int fused = plan.backend != ANYATTN_BACKEND_SLICED;
  printf("%s %s\n%s\n", fused ? "fused" : "sliced", precisions[plan.precision], text);
  if (fused) puts(anyattn_compile(&problem, 0, &text) == ANYATTN_OK ? text : anyattn_last_error());
  anyattn_cuda_status(&text);
  puts(text);
  int64_t calls = 0;
  anyattn_cuda_tuning_file(0, &text, &calls);
  printf("%d calls from %s\n", (int)calls, text);
  return 0;
}
