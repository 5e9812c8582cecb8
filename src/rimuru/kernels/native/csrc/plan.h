// Turns a request's routing into tasks.
#pragma once

#include <algorithm>
#include <vector>

#include "instruction_sets.h"

namespace rimuru {

constexpr int64_t kAddressUnit = 256;

// `Shape` and `Request` are mirrored in library.py.
struct Shape {
  PageLayout page;
  int32_t num_experts, top_k, max_tokens;
};

struct Request {
  const char* base;
  int64_t base_bytes;
  const int64_t* addresses;  // [num_experts], in kAddressUnit from base; negative: served elsewhere
  const int32_t* ids;        // [tokens, top_k]; negative: padding
  const char* x;             // [tokens, hidden]
  char* y;                   // [tokens * top_k, hidden]
  int32_t tokens, page_class;
};

enum class Verdict : int32_t { kAccepted, kBadTokens, kBadId, kBadAddress, kBadClass };

// Assignments that share one reading of an expert's page.
struct Group {
  const char* page;
  const int32_t* assignments;
  int tokens;
  int first_row;  // of its activations in the wave's scratch
};

// Rows [begin, end) of both halves of one projection of one group.
struct Task {
  int group;
  int begin, end;
  bool down;
};

// A request is served in waves, each as many groups as the scratch has rows for. A wave lists all its
// gate and up tasks before its first down task, so by the time one is claimed its inputs are mostly done.
class Plan {
 public:
  Plan(const Shape& shape, InstructionSet set, int threads)
      : shape(shape),
        layout(shape.page),
        kernels{{set, layout.dtype, layout.gate_up}, {set, layout.dtype, layout.down}},
        group_tokens(tokens_that_fit(max_length() * layout.value_bytes())),
        wave_rows(
            std::min<int64_t>(max_assignments(),
                              std::max<int64_t>(group_tokens, kWaveBytes / layout.input_bytes(layout.down)))),
        max_groups(shape.num_experts + max_assignments() / group_tokens),
        threads_(threads),
        ids_(max_assignments()),
        assignments_(max_assignments()),
        cursors_(shape.num_experts) {
    groups.reserve(max_groups);
  }

  // Reads each id and address once, so a writer that breaks the protocol cannot change one after its check.
  Verdict route(const Request& request) {
    groups.clear();
    wave_begin = wave_end = 0;
    if (request.tokens < 0 || request.tokens > shape.max_tokens) return Verdict::kBadTokens;
    const int count = request.tokens * shape.top_k;
    std::copy_n(request.ids, count, ids_.begin());
    std::fill(cursors_.begin(), cursors_.end(), 0);
    for (int i = 0; i < count; ++i) {
      if (ids_[i] >= shape.num_experts) return Verdict::kBadId;
      if (ids_[i] >= 0) ++cursors_[ids_[i]];
    }
    for (int expert = 0, start = 0; expert < shape.num_experts; ++expert) {
      const int tokens = cursors_[expert];
      if (tokens == 0) continue;
      const int64_t address = __atomic_load_n(request.addresses + expert, __ATOMIC_RELAXED);
      if (address >= 0) {
        const int64_t offset = std::min(address, request.base_bytes) * kAddressUnit;  // cannot overflow
        if (offset + layout.bytes > request.base_bytes) return Verdict::kBadAddress;
        add_groups(request.base + offset, assignments_.data() + start, tokens);
      }
      cursors_[expert] = start;
      start += tokens;
    }
    for (int i = 0; i < count; ++i) {
      if (ids_[i] >= 0) assignments_[cursors_[ids_[i]]++] = i;
    }
    // Light groups go last: their tasks are the shortest.
    std::sort(groups.begin(), groups.end(),
              [](const Group& a, const Group& b) { return a.tokens > b.tokens; });
    return Verdict::kAccepted;
  }

  // False when no group is left.
  bool next_wave() {
    wave_begin = wave_end;
    for (int rows = 0; wave_end < std::ptrdiff_t(groups.size()); rows += groups[wave_end++].tokens) {
      if (rows + groups[wave_end].tokens > wave_rows) break;
      groups[wave_end].first_row = rows;
    }
    tasks.clear();
    add_tasks(false);
    add_tasks(true);
    return !tasks.empty();
  }

  const Projection& projection(bool down) const { return down ? layout.down : layout.gate_up; }
  int max_length() const { return std::max(layout.gate_up.length, layout.down.length); }

  const Shape shape;
  const PageLayout layout;
  const Kernels kernels[2];  // gate/up's and down's
  const int group_tokens, wave_rows, max_groups;

  std::vector<Group> groups;
  int wave_begin = 0, wave_end = 0;  // in `groups`
  std::vector<Task> tasks;

 private:
  int max_assignments() const { return shape.max_tokens * shape.top_k; }

  void add_groups(const char* page, const int32_t* assignments, int tokens) {
    for (int parts = divide_up(tokens, group_tokens); parts > 0; --parts) {
      const int share = tokens / parts;
      groups.push_back({page, assignments, share, 0});
      assignments += share;
      tokens -= share;
    }
  }

  // Time for a byte of the group's weights, where 1 is the time to read it.
  int effort(const Group& group, bool down) const {
    return 1 + group.tokens / kernels[down].for_tokens(group.tokens).tokens_per_read;
  }

  void add_tasks(bool down) {
    const Projection& matrix = projection(down);
    int64_t work_left = 0;
    for (int i = wave_begin; i < wave_end; ++i) {
      work_left += matrix.bytes(matrix.rows) * effort(groups[i], down);
    }
    for (int i = wave_begin; i < wave_end; ++i) {
      const int block_rows = kernels[down].for_tokens(groups[i].tokens).block_rows;
      const int weight = effort(groups[i], down);
      for (int begin = 0, end; begin < matrix.rows; begin = end) {
        const int64_t share = work_left / (int64_t{kTasksPerThread} * threads_ * weight);
        end = std::min<int64_t>(matrix.rows, begin + task_rows(matrix, block_rows, share));
        tasks.push_back({i, begin, end, down});
        work_left -= matrix.bytes(end - begin) * weight;
      }
    }
  }

  const int threads_;
  std::vector<int32_t> ids_, assignments_, cursors_;
};

}  // namespace rimuru
