// A layer's work besides its matrix products, for steps of a few tokens on the CPU back end.
// Each function does what its namesake in kernels/reference does.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <vector>

#include "exports.h"
#include "rows.h"
#include "team.h"

using namespace rimuru;

// These are mirrored in small_steps.py.
struct Norm {
  Rows weight;
  float eps;
};

struct Residual {
  Rows hidden, normed;
  Norm norm;
  float scale;
  int32_t tokens, width;
};

struct Routing {
  int32_t* ids;
  float* weights;
  int32_t* counts;
  int32_t experts, top_k;
};

struct Heads {
  Rows pages;  // a row for each address
  int32_t page_tokens, kv_heads, size, heads;

  int64_t entry(bool value, int head, int slot) const {
    return ((int64_t{value} * kv_heads + head) * page_tokens + slot) * size;
  }
};

namespace {

constexpr int kMaxHeadSize = 256;
constexpr int32_t kCpuLane = 2;

using Floats = std::vector<float>;

float dot(const float* a, const float* b, int count) {
  constexpr int kSums = 16;  // independent, so that the loop vectorises
  float sums[kSums] = {};
  int i = 0;
  for (; i + kSums <= count; i += kSums)
    for (int j = 0; j < kSums; ++j) sums[j] += a[i + j] * b[i + j];
  for (; i < count; ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums, sums + kSums, 0.0f);
}

void add_scaled(float* sum, const float* term, float factor, int count) {
  for (int i = 0; i < count; ++i) sum[i] += factor * term[i];
}

void normalise(float* values, int count, const Norm& norm, float* spare) {
  const float factor = 1 / std::sqrt(dot(values, values, count) / count + norm.eps);
  norm.weight.read(0, 0, count, spare);
  for (int i = 0; i < count; ++i) values[i] *= factor * spare[i];
}

// Overwrites `delta`.
void add_to_residual(const Residual& residual, int token, float* delta, float* spare) {
  residual.hidden.read(token, 0, residual.width, spare);
  add_scaled(spare, delta, residual.scale, residual.width);
  residual.hidden.write(token, 0, residual.width, spare);
  residual.hidden.read(token, 0, residual.width, delta);  // the norm sees the sum as it was rounded
  normalise(delta, residual.width, residual.norm, spare);
  residual.normed.write(token, 0, residual.width, delta);
}

// The softmax is taken as the keys go by, so nothing grows with the context.
void attend_one_head(const Heads& kv, int kv_head, const float* query, const int32_t* pages, int length,
                     float scale, float* out) {
  float top = -INFINITY, total = 0, entry[kMaxHeadSize];
  std::fill_n(out, kv.size, 0.0f);
  for (int position = 0; position < length; ++position) {
    const int page = pages[position / kv.page_tokens], slot = position % kv.page_tokens;
    kv.pages.read(page, kv.entry(false, kv_head, slot), kv.size, entry);
    const float score = scale * dot(query, entry, kv.size);
    if (score > top) {
      const float shrink = std::exp(top - score);
      for (int i = 0; i < kv.size; ++i) out[i] *= shrink;
      total *= shrink;
      top = score;
    }
    const float share = std::exp(score - top);
    kv.pages.read(page, kv.entry(true, kv_head, slot), kv.size, entry);
    add_scaled(out, entry, share, kv.size);
    total += share;
  }
  for (int i = 0; i < kv.size; ++i) out[i] /= total;
}

}  // namespace

RIMURU_API int32_t rimuru_add_norm(Rows delta, Residual residual) {
  return guarded([&] {
    Floats values(residual.width), spare(residual.width);
    for (int token = 0; token < residual.tokens; ++token) {
      delta.read(token, 0, residual.width, values.data());
      add_to_residual(residual, token, values.data(), spare.data());
    }
    return 0;
  });
}

RIMURU_API int32_t rimuru_route(Rows logits, int32_t tokens, const float* use_weights, bool renormalise,
                                Routing routing, int32_t* members, int64_t member_stride, float* scores) {
  return guarded([&] {
    Floats logit(routing.experts);
    std::vector<int> order(routing.experts);
    for (int token = 0; token < tokens; ++token) {
      logits.read(token, 0, routing.experts, logit.data());
      for (float& each : logit) each = each > -1e30f ? each : -1e30f;  // NaN too: the order must be total
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + routing.top_k, order.end(),
                        [&](int a, int b) { return logit[a] != logit[b] ? logit[a] > logit[b] : a < b; });
      const auto share = [&](int rank) { return std::exp(logit[order[rank]] - logit[order[0]]); };
      float total = 0;
      for (int rank = 0; rank < (renormalise ? routing.top_k : routing.experts); ++rank) total += share(rank);
      const bool live = use_weights[token] >= 0;
      for (int rank = 0; rank < routing.top_k; ++rank) {
        const int expert = order[rank], assignment = token * routing.top_k + rank;
        routing.ids[assignment] = live ? expert : -1;
        routing.weights[assignment] = share(rank) / total;
        if (!live) continue;
        members[expert * member_stride + routing.counts[expert]++] = assignment;
        scores[expert] += use_weights[token];
      }
    }
    return 0;
  });
}

RIMURU_API int32_t rimuru_combine(Rows outputs, Rows cpu_outputs, Rows shared, Routing routing,
                                  const int32_t* lanes, Residual residual, int64_t* uses_by_lane) {
  return guarded([&] {
    Floats total(residual.width), term(residual.width);
    for (int token = 0; token < residual.tokens; ++token) {
      std::fill(total.begin(), total.end(), 0.0f);
      for (int assignment = token * routing.top_k; assignment < (token + 1) * routing.top_k; ++assignment) {
        const int expert = routing.ids[assignment];
        if (expert < 0) continue;
        const Rows& source = cpu_outputs && lanes[expert] == kCpuLane ? cpu_outputs : outputs;
        source.read(assignment, 0, residual.width, term.data());
        add_scaled(total.data(), term.data(), routing.weights[assignment], residual.width);
      }
      if (shared) {
        shared.read(token, 0, residual.width, term.data());
        add_scaled(total.data(), term.data(), 1, residual.width);
      }
      add_to_residual(residual, token, total.data(), term.data());
    }
    for (int expert = 0; expert < routing.experts; ++expert) {
      if (routing.counts[expert] > 0) ++uses_by_lane[lanes[expert]];
      routing.counts[expert] = 0;
    }
    return 0;
  });
}

// A row of `angles` has `half` cosines, then as many sines.
RIMURU_API int32_t rimuru_rope_and_store(Rows qkv, int32_t tokens, const int32_t* positions,
                                         const int32_t* pages, const float* angles, int32_t half, Norm q_norm,
                                         Norm k_norm, Heads kv) {
  float x[kMaxHeadSize], spare[kMaxHeadSize];
  for (int token = 0; token < tokens; ++token) {
    const float *cos = angles + int64_t{positions[token]} * 2 * half, *sin = cos + half;
    for (int head = 0; head < kv.heads + 2 * kv.kv_heads; ++head) {
      const bool is_query = head < kv.heads, is_value = head >= kv.heads + kv.kv_heads;
      qkv.read(token, head * kv.size, kv.size, x);
      if (const Norm& norm = is_query ? q_norm : k_norm; !is_value && norm.weight)
        normalise(x, kv.size, norm, spare);
      for (int i = 0; i < (is_value ? 0 : half); ++i) {
        const float low = x[i], high = x[half + i];
        x[i] = low * cos[i] - high * sin[i];
        x[half + i] = high * cos[i] + low * sin[i];
      }
      if (is_query) {
        qkv.write(token, head * kv.size, kv.size, x);
      } else if (pages[token] >= 0) {
        const int kv_head = (head - kv.heads) % kv.kv_heads, slot = positions[token] % kv.page_tokens;
        kv.pages.write(pages[token], kv.entry(is_value, kv_head, slot), kv.size, x);
      }
    }
  }
  return 0;
}

// Every sequence has one row.
RIMURU_API int32_t rimuru_attend(Rows query, int32_t sequences, const int32_t* lengths,
                                 const int32_t* page_starts, const int32_t* pages, Heads kv, float scale,
                                 Rows out, Team team) {
  std::atomic<int> next{0};
  team.run([&] {
    float x[kMaxHeadSize], result[kMaxHeadSize];
    for (int task; (task = next.fetch_add(1, std::memory_order_relaxed)) < sequences * kv.heads;) {
      const int row = task / kv.heads, head = task % kv.heads;
      if (lengths[row] == 0) continue;
      query.read(row, head * kv.size, kv.size, x);
      attend_one_head(kv, head / (kv.heads / kv.kv_heads), x, pages + page_starts[row], lengths[row], scale,
                      result);
      out.write(row, head * kv.size, kv.size, result);
    }
  });
  return 0;
}
