// Which expert is in which page of a host store that is too small for them all. It does no I/O.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace rimuru {

// Mirrored in disk.py. The arrays belong to the caller, and outlive the directory.
struct StoreShape {
  const int32_t* expert_classes;  // [experts]
  const int32_t* page_classes;    // [pages]
  const int64_t* page_starts;     // [pages], in bytes
  double* scores;                 // [experts]: never negative
  double decay;                   // of the scores, each step
  int32_t experts, pages;
};

// The pages of the last two requests are held. Of the others, the one whose expert scores least is taken.
class StoreDirectory {
 public:
  explicit StoreDirectory(const StoreShape& shape)
      : shape_(shape), page_of_(shape.experts, kNone), pages_(shape.pages) {}

  // Gives each of `experts`, which rise and share a class, a page. Appends to `absent` those that have yet
  // to be read. False, and nothing is placed, if they break those rules or are too many.
  bool place(const std::vector<int32_t>& experts, std::vector<int32_t>& absent) {
    if (!are_valid(experts)) return false;
    ++request_;
    for (const int32_t expert : experts) {
      if (page_of_[expert] == kNone) {
        absent.push_back(expert);
      } else {
        pages_[page_of_[expert]].request = request_;
      }
    }
    if (absent.empty()) return true;
    if (!rank_victims(shape_.expert_classes[absent[0]], absent.size())) return absent.clear(), false;
    for (size_t i = 0; i < absent.size(); ++i) {
      Page& page = pages_[victims_[i].second];
      if (page.expert != kNone) page_of_[page.expert] = kNone;
      page = {absent[i], request_};
      page_of_[absent[i]] = victims_[i].second;
    }
    return true;
  }

  // Layers run in order, so a number that does not rise begins the next step.
  void count_uses(const std::vector<int32_t>& experts) {
    if (experts.empty() || !are_valid(experts)) return;
    if (experts[0] <= last_used_) age();
    for (const int32_t expert : experts) shape_.scores[expert] += worth_;
    last_used_ = experts.back();
  }

  int64_t start_of(int32_t expert) const { return shape_.page_starts[page_of_[expert]]; }

 private:
  static constexpr int32_t kNone = -1;
  static constexpr int64_t kHeldRequests = 2;
  static constexpr double kMostWorth = 1e100;

  struct Page {
    int32_t expert = kNone;
    int64_t request = 0;  // the last that asked for it
  };

  bool are_valid(const std::vector<int32_t>& experts) const {
    int32_t last = kNone;
    for (const int32_t expert : experts) {
      if (expert <= last || expert >= shape_.experts) return false;
      if (shape_.expert_classes[expert] != shape_.expert_classes[experts[0]]) return false;
      last = expert;
    }
    return true;
  }

  // Puts the `count` best victims first. Empty pages come before any other.
  bool rank_victims(int32_t page_class, size_t count) {
    victims_.clear();
    for (int32_t number = 0; number < shape_.pages; ++number) {
      const Page& page = pages_[number];
      if (shape_.page_classes[number] == page_class && page.request + kHeldRequests <= request_) {
        victims_.emplace_back(page.expert == kNone ? -1.0 : shape_.scores[page.expert], number);
      }
    }
    if (victims_.size() < count) return false;
    std::partial_sort(victims_.begin(), victims_.begin() + count, victims_.end());
    return true;
  }

  // Later uses are worth more, which ranks as if all scores decayed.
  void age() {
    if ((worth_ /= shape_.decay) < kMostWorth) return;
    for (int32_t expert = 0; expert < shape_.experts; ++expert) shape_.scores[expert] /= worth_;
    worth_ = 1;
  }

  const StoreShape shape_;
  std::vector<int32_t> page_of_;  // by expert
  std::vector<Page> pages_;
  std::vector<std::pair<double, int32_t>> victims_;  // score, page
  int32_t last_used_ = kNone;
  int64_t request_ = kHeldRequests;
  double worth_ = 1;  // of a use
};

}  // namespace rimuru
