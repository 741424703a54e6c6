// Stands in for BLAS's sgemm. It sends each call down standard output, and reads the new C from the file
// descriptor in RELAY_ANSWERS. `test_netlib.py` is at the other end.
#include <stdio.h>
#include <stdlib.h>

void sgemm_(const char* transa, const char* transb, const int* m, const int* n, const int* k, const float* alpha,
            const float* a, const int* lda, const float* b, const int* ldb, const float* beta, float* c, const int* ldc) {
  static FILE* answers;
  if (!answers) answers = fdopen(atoi(getenv("RELAY_ANSWERS")), "rb");
  const int sizes[] = {*transa != 'N', *transb != 'N', *m, *n, *k, *lda, *ldb, *ldc};
  const size_t of_c = *ldc * *n;
  fwrite(sizes, sizeof(int), 8, stdout);
  fwrite(alpha, sizeof(float), 1, stdout);
  fwrite(beta, sizeof(float), 1, stdout);
  fwrite(a, sizeof(float), *lda * (sizes[0] ? *m : *k), stdout);
  fwrite(b, sizeof(float), *ldb * (sizes[1] ? *k : *n), stdout);
  fwrite(c, sizeof(float), of_c, stdout);
  fflush(stdout);
  if (fread(c, sizeof(float), of_c, answers) != of_c) exit(1);
}
