// Learning the order in which a model uses its weights.
#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace welter {

/// Guesses the next item from the last two. That tells apart two uses of one weight, such as those of a forward and a
/// backward pass. Until it has seen better, it expects the order of the keys, and the first again after the last.
class Forecast {
 public:
  using Key = std::uint64_t;  ///< 0 is no item's.

  /// An item, and the one that came before it.
  struct Position {
    Key before = 0;
    Key item = 0;
  };

  void add(Key item) { successors_[item] = {}; }
  void remove(Key item) { successors_.erase(item); }
  [[nodiscard]] Position position() const { return position_; }

  void observe(Key item) {
    if (const auto found = successors_.find(position_.item); found != successors_.end()) {
      auto& [latest, earlier] = found->second;
      if (latest.before != position_.before) earlier = latest;
      latest = {position_.before, item};
    }
    position_ = {position_.item, item};
  }

  /// There must be an item.
  [[nodiscard]] Key after(Position position) const {
    if (const auto found = successors_.find(position.item); found != successors_.end()) {
      const auto& [latest, earlier] = found->second;
      const Key next = earlier.before == position.before && earlier.next != 0 ? earlier.next : latest.next;
      if (successors_.contains(next)) return next;
    }
    const auto following = successors_.upper_bound(position.item);
    return (following == successors_.end() ? successors_.begin() : following)->first;
  }

 private:
  struct Successor {
    Key before = 0;
    Key next = 0;
  };

  std::map<Key, std::array<Successor, 2>> successors_;
  Position position_;
};

}  // namespace welter
