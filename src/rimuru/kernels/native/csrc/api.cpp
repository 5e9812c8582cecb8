// The C interface that library.py loads. Sizes and pointers are checked there; routing is checked here.
#include "dense_job.h"
#include "exports.h"
#include "workers.h"

using namespace rimuru;

RIMURU_API int32_t rimuru_interface_version() { return 8; }

RIMURU_API InstructionSet rimuru_best_instruction_set() { return best_instruction_set(); }

RIMURU_API int32_t rimuru_create(const Shape* shapes, int32_t classes, InstructionSet set, int32_t threads,
                                 Workers** workers) {
  return guarded([&] { return *workers = new Workers(shapes, classes, set, threads), 0; });
}

RIMURU_API void rimuru_destroy(Workers* workers) { delete workers; }

RIMURU_API int32_t rimuru_multiply(Workers* workers, const Request* request, const Team* team) {
  return guarded([&] { return static_cast<int32_t>(workers->multiply(*request, *team)); });
}

RIMURU_API int32_t rimuru_multiply_dense(const DenseProduct* product, InstructionSet set, const Team* team) {
  return guarded([&] { return DenseJob(*product, set, *team).run(), 0; });
}

RIMURU_API double rimuru_time_reads(Workers* workers, const char* buffer, int64_t bytes, const Team* team) {
  return guarded([&] { return workers->time_reads(buffer, bytes, *team); });
}

RIMURU_API int32_t rimuru_serve(Workers* workers, const Mailbox* mailbox) {
  return guarded([&] { return workers->serve(*mailbox), 0; });
}

RIMURU_API void rimuru_set_awake(Workers* workers, bool awake) { workers->set_awake(awake); }

RIMURU_API double rimuru_busy_seconds(const Workers* workers) { return workers->busy_seconds(); }
