// Carries out a plan's tasks, on whichever threads turn up.
#pragma once

#include "plan.h"
#include "prefetch.h"
#include "sync.h"

namespace rimuru {

class ExpertJob {
 public:
  ExpertJob(const Shape& shape, InstructionSet set, int threads)
      : plan_(shape, set, threads),
        activation_stride_(round_up(plan_.layout.input_bytes(plan_.layout.down), kLineBytes)),
        activations_(allocate_lines(plan_.wave_rows * activation_stride_)),
        progress_(plan_.max_groups) {
    const PageLayout& layout = plan_.layout;
    const bool ordered = std::max(layout.gate_up.order_at, layout.down.order_at) != Projection::kAbsent;
    for (int i = 0; i < threads; ++i) {
      rooms_.push_back({
          allocate_lines(plan_.group_tokens * max_staged_bytes(plan_.max_length())),
          allocate_lines(ordered ? plan_.group_tokens * layout.value_bytes() * plan_.max_length() : 0),
          allocate_lines(max_factors(plan_.max_length()) * sizeof(float)),
      });
    }
  }

  // The request before this one must be complete.
  Verdict accept(const Request& request) {
    request_ = request;
    return plan_.route(request);
  }

  // Offers the next wave's tasks. False when there are none, and so the request is complete.
  bool advance() {
    if (!plan_.next_wave()) return false;
    for (int i = plan_.wave_begin; i < plan_.wave_end; ++i) {
      progress_[i].rows_left.store(plan_.layout.gate_up.rows, std::memory_order_relaxed);
    }
    tickets_.open(plan_.tasks.size());
    return true;
  }

  bool available() const { return tickets_.available(); }

  // Takes tasks until none is left. True for the one call that completes the request.
  bool work(int thread) {
    Desk desk;
    desk.staged = reinterpret_cast<char*>(rooms_[thread].staged.get());
    desk.reordered = reinterpret_cast<char*>(rooms_[thread].reordered.get());
    desk.factors = reinterpret_cast<float*>(rooms_[thread].factors.get());
    int64_t finished = 0;
    for (const Task* task = claim(); task; ++finished) task = run(*task, desk);
    return finished > 0 && tickets_.finish(finished) && !advance();
  }

 private:
  struct alignas(kApart) Progress {
    std::atomic<int> rows_left;  // of gate and up
  };
  // The memory behind one thread's desk.
  struct Room {
    Lines staged, reordered, factors;
  };
  // One thread's state within one wave. Staging privately costs no more traffic than reading a shared
  // copy would, and nobody waits for it.
  struct Desk {
    const Task* staged_for = nullptr;
    char *staged, *reordered;
    float* factors;
    char* outputs[kMaxGroupTokens];
    alignas(kLineBytes) float sums[2 * kMaxGroupTokens * kMaxBlockRows];
  };
  static constexpr std::chrono::microseconds kSpinForInputs{200};

  const Task* claim() {
    const int64_t ticket = tickets_.claim();
    return ticket == Tickets::kNone ? nullptr : &plan_.tasks[ticket];
  }

  const Kernel& kernel_of(const Task& task) const {
    return plan_.kernels[task.down].for_tokens(plan_.groups[task.group].tokens);
  }

  Block block_at(const Task& task, int row) const {
    const int rows = std::min(kernel_of(task).block_rows, task.end - row);
    return Block::at(plan_.groups[task.group].page, plan_.projection(task.down), row, rows);
  }

  // Null without biases.
  const char* bias_of(const Block& block, int half) const {
    if (block.matrix->bias_at == Projection::kAbsent) return nullptr;
    return block.page + block.matrix->bias_at + block.first_row(half) * plan_.layout.value_bytes();
  }

  // Puts a token's inputs in the order of the matrix's codes. No order can make it read outside `input`.
  template <class Value>
  static void reorder(const char* input, const char* order, uint32_t length, char* output) {
    for (uint32_t i = 0; i < length; ++i) {
      const uint32_t column = std::min(reinterpret_cast<const uint32_t*>(order)[i], length - 1);
      reinterpret_cast<Value*>(output)[i] = reinterpret_cast<const Value*>(input)[column];
    }
  }

  // Tasks are claimed in order and a thread runs its own in order, so the awaited ones never wait in turn.
  // Meanwhile the task's weights are fetched, to keep memory busy.
  void await_activations(const Task& task) const {
    const Block block = block_at(task, task.begin);
    const int64_t half_bytes = (task.end - task.begin) * block.row_bytes;
    Backoff backoff(kSpinForInputs);
    for (int64_t offset = 0; progress_[task.group].rows_left.load(std::memory_order_acquire) > 0;) {
      if (offset >= half_bytes) backoff.wait();
      for (int i = 0; i < 16 && offset < half_bytes; ++i, offset += kLineBytes) {
        for (const char* half : block.halves)
          __builtin_prefetch(half + offset, 0, static_cast<int>(Cache::kL2));
      }
    }
  }

  void stage(const Task& task, Desk& desk) const {
    if (desk.staged_for && desk.staged_for->group == task.group && desk.staged_for->down == task.down) return;
    desk.staged_for = &task;
    if (task.down) await_activations(task);
    const Group& group = plan_.groups[task.group];
    const Projection& matrix = plan_.projection(task.down);
    const int64_t token_bytes = plan_.layout.input_bytes(plan_.layout.gate_up);
    const char* inputs[kMaxGroupTokens];
    for (int i = 0; i < group.tokens; ++i) {
      const int64_t assignment = group.assignments[i];
      char* activation = activations_.get()->bytes + (group.first_row + i) * activation_stride_;
      inputs[i] = task.down ? activation : request_.x + assignment / plan_.shape.top_k * token_bytes;
      desk.outputs[i] = task.down ? request_.y + assignment * token_bytes : activation;
      if (matrix.order_at != Projection::kAbsent) {
        char* reordered = desk.reordered + i * plan_.layout.input_bytes(matrix);
        const auto move = plan_.layout.value_bytes() == 2 ? reorder<uint16_t> : reorder<uint32_t>;
        move(inputs[i], group.page + matrix.order_at, matrix.length, reordered);
        inputs[i] = reordered;
      }
    }
    kernel_of(task).stage(inputs, group.tokens, matrix, desk.staged);
  }

  // Returns the thread's next task, which it claims one block early in order to prefetch across the seam.
  const Task* run(const Task& task, Desk& desk) {
    stage(task, desk);
    const Kernel& kernel = kernel_of(task);
    const int tokens = plan_.groups[task.group].tokens;
    const Task* following = nullptr;
    Block block = block_at(task, task.begin);
    for (int row = task.begin; row < task.end; row += kernel.block_rows) {
      Block next{};
      if (row + block.rows < task.end) {
        next = block_at(task, row + block.rows);
      } else if ((following = claim())) {
        next = block_at(*following, following->begin);
      }
      const char* biases[] = {bias_of(block, 0), bias_of(block, 1)};
      for (const char* bias : biases) {
        if (bias) prefetch(bias, block.rows * plan_.layout.value_bytes());
      }
      kernel.multiply(block, next, desk.staged, tokens, desk.sums, desk.factors);
      float* second_half = desk.sums + tokens * kernel.block_rows;
      if (biases[0]) {
        kernel.add_bias(desk.sums, tokens, block.rows, biases[0]);
        kernel.add_bias(second_half, tokens, block.rows, biases[1]);
      }
      if (!task.down) kernel.activate(desk.sums, tokens, plan_.layout.activation);
      if (task.down || !plan_.layout.activation.gated()) {
        kernel.store(second_half, tokens, block.rows, desk.outputs, block.matrix->second + row);
      }
      kernel.store(desk.sums, tokens, block.rows, desk.outputs, row);
      block = next;
    }
    if (!task.down)
      progress_[task.group].rows_left.fetch_sub(task.end - task.begin, std::memory_order_release);
    return following;
  }

  Plan plan_;
  Request request_{};
  const int64_t activation_stride_;
  const Lines activations_;         // [wave_rows, width]
  std::vector<Progress> progress_;  // by group
  std::vector<Room> rooms_;         // by thread
  Tickets tickets_;
};

}  // namespace rimuru
