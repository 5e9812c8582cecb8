// The product with a quantised matrix outside the experts, on the CPU back end.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "instruction_sets.h"
#include "rows.h"
#include "team.h"

namespace rimuru {

// Mirrored in library.py. The matrix is block-diagonal: `groups` of `first`, one below the other.
struct DenseProduct {
  Projection first;
  const char* bytes;
  Rows x, bias, out;  // [tokens, groups * columns], [1, groups * rows] and [tokens, groups * rows]
  int32_t tokens, groups;
};

// A batch is one group with some of the tokens. A task is a run of one batch's rows.
class DenseJob {
 public:
  // Allocates all that `run` needs, since nothing may throw inside a parallel region.
  DenseJob(const DenseProduct& product, InstructionSet set, Team team)
      : product_(product),
        team_(team),
        value_bytes_(value_bytes(product.x.dtype)),
        kernels_(set, product.x.dtype, product.first),
        batches_in_group_(divide_up(product.tokens, tokens_that_fit(product.first.length * value_bytes_))),
        batch_tokens_(divide_up(product.tokens, batches_in_group_)),
        kernel_(kernels_.for_tokens(batch_tokens_)) {
    const Projection& matrix = product.first;
    const int threads = std::max(team.threads, 1);
    const int64_t batches = int64_t{batches_in_group_} * product.groups;
    const int64_t share = matrix.bytes(matrix.rows) * batches / (kDenseTasksPerThread * threads);
    task_rows_ = task_rows(matrix, kernel_.block_rows, share);
    tasks_in_batch_ = divide_up(matrix.rows, task_rows_);
    tasks_ = batches * tasks_in_batch_;
    for (int i = 0; i < threads; ++i) {
      rooms_.push_back({allocate_lines(batch_tokens_ * max_staged_bytes(matrix.length)),
                        allocate_lines(max_factors(matrix.length) * sizeof(float))});
    }
  }

  void run() {
    team_.run([this] { work(rooms_[next_room_++]); });
  }

 private:
  struct Room {
    Lines staged, factors;
  };

  void work(const Room& room) {
    char* const staged = room.staged.get()->bytes;
    float* const factors = reinterpret_cast<float*>(room.factors.get());
    alignas(kLineBytes) float sums[2 * kMaxGroupTokens * kMaxBlockRows];
    for (int64_t task, staged_batch = -1; (task = next_task_++) < tasks_;) {
      const int64_t batch = task / tasks_in_batch_;
      const int group = batch / batches_in_group_, first = batch % batches_in_group_ * batch_tokens_;
      const int tokens = std::min(batch_tokens_, product_.tokens - first);
      const Projection matrix = matrix_of(group);
      if (batch != staged_batch) stage(matrix, group, first, tokens, staged);
      staged_batch = batch;

      const int begin = task % tasks_in_batch_ * task_rows_, end = std::min(begin + task_rows_, matrix.rows);
      const auto block_at = [&](int row) {
        return row < end ? Block::at(product_.bytes, matrix, row, std::min(kernel_.block_rows, end - row)) : Block{};
      };
      for (int row = begin; row < end; row += kernel_.block_rows) {
        const Block block = block_at(row);
        kernel_.multiply(block, block_at(row + block.rows), staged, tokens, sums, factors);
        store(block, group, first, tokens, sums);
      }
    }
  }

  int64_t group_rows() const { return product_.first.rows + product_.first.second; }

  Projection matrix_of(int group) const {
    Projection matrix = product_.first;
    for (Part& part : matrix.parts) part.at += group * group_rows() * part.row_bytes;
    return matrix;
  }

  void stage(const Projection& matrix, int group, int first, int tokens, char* staged) const {
    const char* inputs[kMaxGroupTokens];
    for (int i = 0; i < tokens; ++i) {
      const int64_t value = (first + i) * product_.x.stride + int64_t{group} * matrix.length;
      inputs[i] = static_cast<const char*>(product_.x.data) + value * value_bytes_;
    }
    kernel_.stage(inputs, tokens, matrix, staged);
  }

  void store(const Block& block, int group, int first, int tokens, float* sums) const {
    for (int half = 0; half < 2; ++half) {
      const int64_t column = group * group_rows() + block.first_row(half);
      float bias[kMaxBlockRows] = {};
      if (product_.bias) product_.bias.read(0, column, block.rows, bias);
      for (int token = 0; token < tokens; ++token, sums += kernel_.block_rows) {
        for (int i = 0; i < block.rows; ++i) sums[i] += bias[i];
        product_.out.write(first + token, column, block.rows, sums);
      }
    }
  }

  const DenseProduct product_;
  const Team team_;
  const int64_t value_bytes_;
  const Kernels kernels_;
  const int batches_in_group_, batch_tokens_;
  const Kernel& kernel_;
  int task_rows_, tasks_in_batch_;
  int64_t tasks_;
  std::vector<Room> rooms_;  // by thread
  std::atomic<int> next_room_{0};
  std::atomic<int64_t> next_task_{0};
};

}  // namespace rimuru
