#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "base/bf16.hpp"
#include "kv/ranges.hpp"
#include "support/on_device.hpp"
#include "welter/error.hpp"
#include "welter/kv_cache.hpp"
#include "welter/welter.h"

#ifdef WELTER_HAS_CUDA
#include "base/cuda/runtime.hpp"
#endif

namespace welter::testing {
namespace {

using Values = std::vector<Bf16>;
using Pages = std::vector<std::int32_t>;
using Slots = std::vector<std::int64_t>;

constexpr int kHeads = 2;
constexpr Bf16 kNan = 0x7fc0;

/// A GPU gives these heads to one warp, to two with a ring each, and to four that share a ring.
constexpr KvHeadSize kOneOfEachDivision[] = {{128, 128}, {512, 512}, {kKvLatentSize, 512}};

/// `patched` fills most sheets' patches, and makes some overflow. `outliers` and `noise` make all overflow.
enum class Kind { gaussian, patched, outliers, noise, zeros };

Values values_of(Kind kind, std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Values values(count);
  for (std::size_t index = 0; index < count && kind != Kind::zeros; ++index) {
    float value = normal(random);
    if (kind == Kind::patched && random() % 200 == 0) value = std::ldexp(value, -20 - static_cast<int>(random() % 120));
    if (kind == Kind::outliers && index % 61 == 7) value = std::ldexp(value, 20);
    values[index] = kind == Kind::noise ? static_cast<Bf16>(random()) : to_bf16(value);
  }
  return values;
}

Slots slots_from(std::int64_t first, int count) {
  Slots slots(count);
  std::iota(slots.begin(), slots.end(), first);
  return slots;
}

/// A cache, beside the keys and values that it should hold.
struct Mirror {
  Mirror(KvHeadSize head_size, int page_count, int entries, const Queue& on, bool is_dirty = false)
      : queue(on),
        size(head_size),
        width(kHeads * size.keys),
        value_width(kHeads * size.values),
        pages(values_of(is_dirty ? Kind::noise : Kind::zeros,
                        page_count * kv_page_bytes(kHeads, size.keys, size.values) / 2, 9),
              on),
        pool(Values(kv_pool_bytes(size.keys, entries) / 2), on),
        cache{.pages = std::as_writable_bytes(pages.span()),
              .pool = std::as_writable_bytes(pool.span()),
              .heads = kHeads,
              .head_size = size.keys,
              .value_size = size.values},
        keys(page_count * 16 * width),
        values(page_count * 16 * value_width),
        filled(page_count) {}

  Mirror(int head_size, int page_count, int entries, const Queue& on)
      : Mirror({head_size, head_size}, page_count, entries, on) {}

  [[nodiscard]] bool is_latent() const { return size.keys == kKvLatentSize; }

  [[nodiscard]] const Bf16* key(int slot, int head) const { return &keys[slot * width + head * size.keys]; }
  [[nodiscard]] const Bf16* value(int slot, int head) const {
    return is_latent() ? key(slot, head) : &values[slot * value_width + head * size.values];
  }

  /// Each token of `both` is its keys and then its values, in 2 x `width` channels. Returns which tokens were lost.
  std::vector<std::uint8_t> append(const Slots& slots, const Values& both) {
    const OnQueue source(both, queue);
    const OnQueue places(slots, queue);
    const OnQueue lost(std::vector<std::uint8_t>(slots.size()), queue);
    kv_append(cache, {source.data(), source.data() + width, places.span(), 2 * width, 2 * width, lost.data()}, queue);
    std::vector<std::uint8_t> were_lost = lost.download();
    for (std::size_t token = 0; token < slots.size(); ++token) {
      if (slots[token] < 0 || slots[token] / 16 >= std::ssize(filled)) continue;
      filled[slots[token] / 16] = static_cast<int>(slots[token] % 16) + 1;
      std::copy_n(&both[2 * token * width], width, &keys[slots[token] * width]);
      std::copy_n(&both[(2 * token + 1) * width], value_width, &values[slots[token] * value_width]);
    }
    return were_lost;
  }

  std::vector<std::uint8_t> append(const Slots& slots, Kind kind) {
    return append(slots, values_of(kind, slots.size() * 2 * width, ++seed));
  }

  void copy(int from, int to) {
    kv_copy_pages(cache, OnQueue(Pages{from}, queue).span(), OnQueue(Pages{to}, queue).span(), queue);
    std::copy_n(&keys[from * 16 * width], 16 * width, &keys[to * 16 * width]);
    std::copy_n(&values[from * 16 * value_width], 16 * value_width, &values[to * 16 * value_width]);
    filled[to] = filled[from];
  }

  void release(const Pages& released) {
    kv_release_pages(cache, OnQueue(released, queue).span(), queue);
    for (const int page : released) filled[page] = 0;
  }

  [[nodiscard]] Pages all_pages() const {
    Pages all(filled.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  /// The slots that read as lost. Any other difference is a failure.
  [[nodiscard]] Slots read_back() const {
    const OnQueue<Bf16> outputs[2] = {{Values(keys.size()), queue}, {Values(values.size()), queue}};
    kv_read_pages(cache, OnQueue(all_pages(), queue).span(), outputs[0].data(), outputs[1].data(), queue);
    const Values read[2] = {outputs[0].download(), outputs[1].download()};
    Slots lost;
    for (int slot = 0; slot < 16 * std::ssize(filled); ++slot) {
      for (int sheet = 0; sheet < 2 * kHeads && slot % 16 < filled[slot / 16]; ++sheet) {
        if (sheet % 2 == 1 && is_latent()) continue;
        const int channels = sheet % 2 == 0 ? size.keys : size.values;
        const int at = (slot * kHeads + sheet / 2) * channels;
        const std::span actual(&read[sheet % 2][at], channels);
        if (std::equal(actual.begin(), actual.end(), &(sheet % 2 == 0 ? keys : values)[at])) continue;
        if (std::ranges::count(actual, kNan) != channels) {
          ADD_FAILURE() << "slot " << slot << ", sheet " << sheet << " is wrong at head size " << cache.head_size;
          return {};
        }
        if (lost.empty() || lost.back() != slot) lost.push_back(slot);
      }
    }
    return lost;
  }

  [[nodiscard]] KvPoolStatus status() const { return kv_pool_status(cache, queue); }

  Queue queue;
  KvHeadSize size;
  int width;
  int value_width;
  OnQueue<Bf16> pages;
  OnQueue<Bf16> pool;
  KvCache cache;
  Values keys;
  Values values;
  std::vector<int> filled;
  unsigned seed = 0;
};

/// Sequences on shuffled pages, whose unused tokens hold noise.
struct Batch {
  Batch(KvHeadSize head_size, const std::vector<int>& sequence_lengths, Kind kind, const Queue& queue,
        int entries = 1000)
      : lengths(sequence_lengths),
        table_pages(std::ranges::max(lengths) / 16 + 1),
        mirror(head_size, table_pages * static_cast<int>(lengths.size()), entries, queue, true),
        table(mirror.all_pages()) {
    std::ranges::shuffle(table, std::mt19937(1));
    Slots slots;
    for (int sequence = 0; sequence < std::ssize(lengths); ++sequence) {
      for (int token = 0; token < lengths[sequence]; ++token) slots.push_back(slot(sequence, token));
    }
    mirror.append(slots, kind);
  }

  [[nodiscard]] int slot(int sequence, int token) const {
    return table[sequence * table_pages + token / 16] * 16 + token % 16;
  }

  /// Fills in the arrays of `attention`. `starts` says where each sequence's queries are.
  [[nodiscard]] Values attend(KvAttention attention, const Values& queries, const std::vector<int>& starts,
                              const std::vector<float>& sinks = {}, const KvTokens& appended = {}) const {
    const Queue& queue = mirror.queue;
    const OnQueue queries_there(queries, queue);
    const OnQueue out(Values(queries.size() / mirror.size.keys * mirror.size.values, 0x7777), queue);
    const OnQueue table_there(table, queue);
    const OnQueue lengths_there(lengths, queue);
    const OnQueue starts_there(starts, queue);
    const OnQueue sinks_there(sinks, queue);
    attention.queries = queries_there.data();
    attention.out = out.data();
    attention.sequences = static_cast<int>(lengths.size());
    attention.block_table = table_there.data();
    attention.table_pages = table_pages;
    attention.lengths = lengths_there.data();
    if (starts.back() != attention.sequences * attention.query_tokens) attention.query_starts = starts_there.data();
    if (!sinks.empty()) attention.sinks = sinks_there.data();
    const OnQueue workspace(Values(kv_attention_workspace_bytes(mirror.cache, attention, queue.device) / 2, kNan),
                            queue);
    if (appended.slots.empty()) {
      kv_attend(mirror.cache, attention, std::as_writable_bytes(workspace.span()), queue);
    } else {
      kv_append_and_attend(mirror.cache, appended, attention, std::as_writable_bytes(workspace.span()), queue);
    }
    return out.download();
  }

  /// The largest error of one query against float64, as a fraction of what rounding weights and outputs to BF16 allows.
  [[nodiscard]] double error(const KvAttention& attention, int sequence, int position, int head, const Bf16* query,
                             const Bf16* out, double sink) const {
    const int size = mirror.size.values;
    const int first = attention.window > 0 ? std::max(0, position - attention.window + 1) : 0;
    std::vector<double> sums(size);
    std::vector<double> magnitudes(size);
    double total = std::exp(sink);
    for (int token = first; token <= position; ++token) {
      const Bf16* key = mirror.key(slot(sequence, token), head / (attention.query_heads / kHeads));
      const Bf16* value = mirror.value(slot(sequence, token), head / (attention.query_heads / kHeads));
      double score = 0;
      for (int channel = 0; channel < mirror.size.keys; ++channel) {
        score += double{to_float(query[channel])} * to_float(key[channel]);
      }
      score *= attention.scale != 0 ? attention.scale : 1 / std::sqrt(mirror.size.keys);
      const double weight =
          std::exp(attention.soft_cap > 0 ? attention.soft_cap * std::tanh(score / attention.soft_cap) : score);
      total += weight;
      for (int channel = 0; channel < size; ++channel) {
        sums[channel] += weight * to_float(value[channel]);
        magnitudes[channel] += weight * std::abs(to_float(value[channel]));
      }
    }
    double worst = 0;
    if (total == 0) total = 1;
    for (int channel = 0; channel < size; ++channel) {
      const double allowed = (std::abs(sums[channel]) + magnitudes[channel]) / total / 250 + 1e-37;
      const double error = std::abs(to_float(out[channel]) - sums[channel] / total) / allowed;
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
    return worst;
  }

  std::vector<int> lengths;
  int table_pages;
  Mirror mirror;
  Pages table;
};

template <class Action>
void expect_refusal(const Action& action, const char* cause) {
  EXPECT_THAT(action, ::testing::ThrowsMessage<Error>(::testing::HasSubstr(cause)));
}

using Cache = OnEachDevice;
WELTER_ON_EACH_DEVICE(Cache);

TEST_P(Cache, ReturnsEveryPatternAloneAndAmongOthers) {
  for (const KvHeadSize head_size : kKvHeadSizes) {
    // The keys hold every pattern, and so do the values.
    const int pages = 65536 / (16 * kHeads * head_size.values) + 1;
    const int tokens = 16 * pages;
    Mirror mirror(head_size, pages, pages * kv_page_sheets(kHeads, head_size.keys), queue);
    Values patterns(2 * tokens * mirror.width);
    for (std::size_t at = 0; at < patterns.size(); ++at) {
      const std::size_t width = at / mirror.width % 2 == 0 ? mirror.width : mirror.value_width;
      patterns[at] = static_cast<Bf16>(at / (2 * mirror.width) * width + at % mirror.width);
    }
    for (int round = 0; round < 2; ++round) {
      mirror.append(slots_from(0, tokens), patterns);
      EXPECT_EQ(mirror.read_back(), Slots{});
      std::ranges::shuffle(patterns, std::mt19937(1));
    }
  }
}

TEST_P(Cache, HoldsOrdinaryValuesInUnder12Point3Bits) {
  constexpr int kPages = 50;
  Mirror mirror(128, kPages, 2 * kHeads * kPages / 100, queue);
  EXPECT_LE(8.0 * (mirror.cache.pages.size() + mirror.cache.pool.size()) / (2 * mirror.keys.size()), 12.3);
  for (const Kind kind : {Kind::gaussian, Kind::zeros}) {
    mirror.append(slots_from(0, 16 * kPages), kind);
    EXPECT_EQ(mirror.read_back(), Slots{});
    EXPECT_EQ(mirror.status().used, 0);
  }
}

TEST_P(Cache, SurvivesAnyOrderOfAppendsRewritesCopiesAndReleases) {
  constexpr int kPages = 4;
  for (const KvHeadSize head_size : kKvHeadSizes) {
    Mirror mirror(head_size, kPages, kPages * kv_page_sheets(kHeads, head_size.keys), queue, true);
    std::mt19937 random(head_size.keys);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    for (int step = 0; step < 120 && !HasFailure(); ++step) {
      const int page = below(kPages);
      if (step % 11 == 10) {
        mirror.release({page});
      } else if (step % 7 == 6 && mirror.filled[page] > 0) {
        mirror.copy(page, (page + 1) % kPages);
      } else {
        const int first = below(3) > 0 ? mirror.filled[page] % 16 : below(mirror.filled[page] + 1) % 16;
        Slots slots = slots_from(16 * page + first, 1 + below(16 - first));
        slots.insert(slots.begin(), -1);
        mirror.append(slots, below(3) > 0 ? Kind::patched : static_cast<Kind>(below(5)));
      }
      EXPECT_EQ(mirror.read_back(), Slots{}) << "step " << step;
    }
    mirror.release(mirror.all_pages());
    EXPECT_EQ(mirror.status().used, 0);
    EXPECT_EQ(mirror.status().refusals, 0);
  }
}

TEST_P(Cache, PagesThatLeaveAsBytesComeBackWithTheirOverflows) {
  for (const KvHeadSize size : kKvHeadSizes) {
    const int sheets = 3 * kv_page_sheets(kHeads, size.keys);
    Mirror source(size, 4, sheets, queue, true);  // Its last page is never written.
    source.append(slots_from(0, 16), Kind::noise);
    source.append(slots_from(16, 16), Kind::patched);
    source.append(slots_from(32, 7), Kind::outliers);
    const OnQueue pages(source.all_pages(), queue);
    const OnQueue found(std::vector<std::uint8_t>(sheets / 3 * 4, 9), queue);
    kv_find_overflows(source.cache, pages.span(), found.data(), queue);
    Pages numbers;
    int count = 0;
    for (const std::uint8_t has_entry : found.download()) numbers.push_back(has_entry == 1 ? count++ : -1);
    ASSERT_EQ(count, source.status().used);
    const OnQueue places(numbers, queue);
    const OnQueue saved(std::vector<std::byte>(count * kv_overflow_bytes(size.keys)), queue);
    kv_save_overflows(source.cache, pages.span(), places.data(), saved.data(), queue);

    for (const int entries : {2 * sheets, count - 1}) {
      if (entries < count && size.keys > 256) continue;  // `read_back` knows no head that is lost in part.
      Mirror target(size, 4, entries, queue);
      if (entries > count) target.append(slots_from(0, 48), Kind::noise);
      copy_bytes(source.cache.pages, target.cache.pages.data(), queue);
      std::tie(target.keys, target.values, target.filled) = std::tie(source.keys, source.values, source.filled);
      kv_restore_overflows(target.cache, pages.span(), places.data(), saved.data(), queue);
      kv_sweep_pool(target.cache, queue);
      EXPECT_EQ(target.status().used, std::min(count, entries));
      EXPECT_EQ(target.read_back().empty(), entries > count);  // A full pool loses tokens.
    }
  }
}

TEST_P(Cache, ManyWritersFillThePoolToItsLastEntry) {
  Mirror mirror(64, 100, 2 * kHeads * 100, queue);
  for (int round = 0; round < 2; ++round) {
    mirror.append(slots_from(0, 1600), Kind::noise);
    EXPECT_EQ(mirror.read_back(), Slots{});
    EXPECT_EQ(mirror.status().used, mirror.status().entries);
  }
}

TEST_P(Cache, AFullPoolLosesOnlyTheTokensThatItNamesUntilThereIsRoom) {
  Mirror mirror(128, 3, 2 * kHeads, queue);
  mirror.append(slots_from(0, 16), Kind::outliers);
  mirror.append(slots_from(16, 5), Kind::gaussian);
  EXPECT_THAT(mirror.append(slots_from(21, 2), Kind::noise), ::testing::Each(1));
  EXPECT_THAT(mirror.append({23, 32}, Kind::gaussian), ::testing::ElementsAre(1, 0));
  EXPECT_EQ(mirror.read_back(), slots_from(21, 3));
  EXPECT_EQ(mirror.status().refusals, 2 * kHeads);

  mirror.copy(0, 2);
  EXPECT_EQ(mirror.read_back().size(), 3 + 16);
  mirror.release({0, 2});
  EXPECT_THAT(mirror.append(slots_from(21, 3), Kind::noise), ::testing::Each(0));
  EXPECT_EQ(mirror.read_back(), Slots{});
}

TEST_P(Cache, ASpillTakesWhatThePoolCannotAsFarAsItIsBacked) {
  constexpr int kPages = 20;
  constexpr int kSheets = 2 * kHeads * kPages;
  Mirror mirror(128, kPages, 32, queue);
  const OnQueue spill(Values(kv_pool_bytes(128, kSheets) / 2), queue);
  const OnQueue counts(std::vector<std::int64_t>{0, 10}, queue);
  mirror.cache.spill = std::as_writable_bytes(spill.span());
  mirror.cache.spill_counts = reinterpret_cast<KvSpillCounts*>(counts.data());
  mirror.append(slots_from(0, 16 * kPages), Kind::noise);
  EXPECT_EQ(mirror.status().refusals, kSheets - 30 - 10);
  const Values written = spill.download();
  EXPECT_THAT(std::span(written).subspan(10 * 1040 / 2), ::testing::Each(0));

  const std::int64_t backed = kSheets;
  copy_bytes(std::as_bytes(std::span(&backed, 1)), reinterpret_cast<std::byte*>(counts.data() + 1), queue);
  for (int token = 0; token < 16; ++token) {
    Slots slots;
    for (int page = 0; page < kPages; ++page) slots.push_back(16 * page + token);
    EXPECT_THAT(mirror.append(slots, Kind::noise), ::testing::Each(0));
  }
  mirror.copy(0, 1);
  EXPECT_EQ(mirror.read_back(), Slots{});
  EXPECT_EQ(mirror.status().used + counts.download()[0], kSheets);
  mirror.release(mirror.all_pages());
  EXPECT_EQ(mirror.status().used + counts.download()[0], 0);
}

TEST_P(Cache, ASweepFreesOnlyTheEntriesOfThisLayersOverwrittenPages) {
  Mirror first(64, 3, 12 * kHeads, queue);
  Mirror second(64, 3, 0, queue);
  second.cache.pool = first.cache.pool;
  second.cache.layer = 1;
  for (Mirror* mirror : {&first, &second}) {
    mirror->append(slots_from(0, 48), Kind::noise);
    const Values other_use = values_of(Kind::gaussian, kv_page_bytes(kHeads, 64) / 2, 1);
    copy_bytes(std::as_bytes(std::span(other_use)), mirror->cache.pages.data(), queue);
    mirror->filled[0] = 0;
  }
  kv_sweep_pool(second.cache, queue);
  EXPECT_EQ(first.status().used, 10 * kHeads);
  kv_sweep_pool(first.cache, queue);
  EXPECT_EQ(first.status().used, 8 * kHeads);
  EXPECT_EQ(first.read_back(), Slots{});
  EXPECT_EQ(second.read_back(), Slots{});
}

TEST_P(Cache, SkipsASlotThatRepeats) {
  Mirror mirror(64, 1, 2 * kHeads, queue);
  Values both = values_of(Kind::noise, 8 * mirror.width, 1);
  mirror.append({0, 1, 1, 1}, both);
  std::copy_n(&both[2 * mirror.width], mirror.width, &mirror.keys[mirror.width]);
  std::copy_n(&both[3 * mirror.width], mirror.width, &mirror.values[mirror.width]);
  EXPECT_EQ(mirror.read_back(), Slots{});
}

TEST_P(Cache, LayersShareAPoolAndCannotFreeEachOthersEntries) {
  Mirror first(64, 1, 4 * kHeads, queue);
  Mirror second(64, 1, 0, queue);
  second.cache.pool = first.cache.pool;
  second.cache.layer = 1;
  first.append(slots_from(0, 16), Kind::noise);
  copy_bytes(first.cache.pages, second.cache.pages.data(), queue);
  second.append(slots_from(0, 16), Kind::noise);
  EXPECT_EQ(first.read_back(), Slots{});
  EXPECT_EQ(second.read_back(), Slots{});
  EXPECT_EQ(first.status().used, 4 * kHeads);
}

TEST_P(Cache, AttentionAgreesWithFloat64AndWithItself) {
  std::mt19937 random(1);
  const auto pick = [&](std::initializer_list<int> choices) { return choices.begin()[random() % choices.size()]; };
  for (int trial = 0; trial < 6 * std::ssize(kKvHeadSizes); ++trial) {
    const auto [size, value_size] = kKvHeadSizes[trial % kKvHeadSizes.size()];
    const auto kind = static_cast<Kind>(trial / kKvHeadSizes.size() % 3);
    const Batch batch({size, value_size}, {pick({0, 1, 2, 16}), pick({17, 47, 64}), trial % 4 == 0 ? 421 : 150}, kind,
                      queue);
    const KvAttention attention{.query_heads = kHeads * pick({1, 4, 4, 7}),
                                .query_tokens = pick({1, 1, 2, 5}),
                                .scale = kind == Kind::outliers ? 1e-7F : 0.25F * pick({0, 1}),
                                .window = pick({0, 0, 1, 37, 128}),
                                .soft_cap = 1.0F * pick({0, 0, 3}),
                                .splits = trial % 8 == 0 ? 0 : pick({0, 1, 1, 3, 40})};
    std::vector<int> starts{0};
    for (int sequence = 0; sequence < 3; ++sequence) {
      starts.push_back(starts.back() + (trial % 2 == 0 || sequence == 2 ? attention.query_tokens : pick({0, 1})));
    }
    std::vector<float> sinks(attention.query_heads * pick({0, 1}));
    std::iota(sinks.begin(), sinks.end(), -1.0F);
    const Values queries = values_of(Kind::gaussian, starts.back() * attention.query_heads * size, trial);
    const Values out = batch.attend(attention, queries, starts, sinks);
    EXPECT_TRUE(out == batch.attend(attention, queries, starts, sinks));

    double worst = 0;
    for (int sequence = 0; sequence < 3; ++sequence) {
      for (int row = starts[sequence] * attention.query_heads; row < starts[sequence + 1] * attention.query_heads;
           ++row) {
        const int position = batch.lengths[sequence] - starts[sequence + 1] + row / attention.query_heads;
        const int head = row % attention.query_heads;
        worst = std::max(worst, batch.error(attention, sequence, position, head, &queries[row * size],
                                            &out[row * value_size], sinks.empty() ? -INFINITY : sinks[head]));
      }
    }
    EXPECT_LE(worst, 1) << "trial " << trial << ": head size " << size << ", " << attention.query_heads << " heads, "
                        << attention.query_tokens << " tokens, window " << attention.window << ", splits "
                        << attention.splits;
  }
}

TEST_P(Cache, AttentionAnswersEachOfManyUnequalSequences) {
  std::mt19937 random(3);
  std::vector<int> lengths(300);
  for (int& length : lengths) length = static_cast<int>(random() % (random() % 8 == 0 ? 400 : 60));
  const Batch batch({64, 64}, lengths, Kind::gaussian, queue);
  std::vector<int> starts(lengths.size() + 1);
  std::iota(starts.begin(), starts.end(), 0);
  const KvAttention attention{.query_heads = kHeads};
  const Values queries = values_of(Kind::gaussian, starts.back() * kHeads * 64, 1);
  const Values out = batch.attend(attention, queries, starts);
  for (int row = 0; row < starts.back() * kHeads; ++row) {
    const int sequence = row / kHeads;
    ASSERT_LE(batch.error(attention, sequence, lengths[sequence] - 1, row % kHeads, &queries[row * 64], &out[row * 64],
                          -INFINITY),
              1);
  }
}

TEST_P(Cache, AttentionGivesNanOnlyToWhoSeesALostTokenOrAMissingPage) {
  for (const KvHeadSize size : kOneOfEachDivision) {
    Batch batch(size, {40, 40, 40, 40}, Kind::gaussian, queue, 0);
    batch.mirror.append({batch.slot(1, 39)}, Kind::noise);
    batch.table[2 * batch.table_pages] = -1;
    batch.lengths[3] = 16 * batch.table_pages + 1;
    const Values queries = values_of(Kind::gaussian, 8 * batch.mirror.width, 1);
    const int all = batch.mirror.value_width;
    for (const int splits : {1, 2}) {
      const auto nans = [&](int window) {
        const KvAttention attention{.query_heads = kHeads, .query_tokens = 2, .window = window, .splits = splits};
        const Values out = batch.attend(attention, queries, {0, 2, 4, 6, 8});
        std::vector<int> counts(8);
        for (std::size_t at = 0; at < out.size(); ++at) counts[at / all] += std::isnan(to_float(out[at]));
        return counts;
      };
      EXPECT_THAT(nans(0), ::testing::ElementsAre(0, 0, 0, all, all, all, all, all));
      EXPECT_THAT(nans(20), ::testing::ElementsAre(0, 0, 0, all, 0, 0, all, all));
    }
  }
}

TEST_P(Cache, HiddenLossesAreFinite) {
  for (const KvHeadSize size : kOneOfEachDivision) {
    Batch batch(size, {40, 3}, Kind::outliers, queue, 0);
    batch.mirror.cache.hides_losses = true;
    const Values queries = values_of(Kind::gaussian, 2 * batch.mirror.width, 1);
    for (const Bf16 value : batch.attend({.query_heads = kHeads}, queries, {0, 1, 2})) {
      ASSERT_TRUE(std::isfinite(to_float(value)));
    }
    EXPECT_GT(batch.mirror.status().refusals, 0);
  }
}

TEST_P(Cache, LatentAttentionIsRightWhenRingsGoRoundManyTimes) {
  for (const Kind kind : {Kind::patched, Kind::outliers}) {
    const Batch batch({kKvLatentSize, 512}, {250, 7, 650}, kind, queue);
    for (const int splits : {0, 1, 2}) {
      // The window starts at an odd page. The large scale makes the peaks rise many times.
      const KvAttention attention{.query_heads = 16 * kHeads,
                                  .scale = kind == Kind::outliers ? 1e-7F : 0.25F * splits,
                                  .window = splits == 1 ? 625 : 0,
                                  .splits = splits};
      const Values queries = values_of(Kind::gaussian, 3 * attention.query_heads * kKvLatentSize, 1);
      const Values out = batch.attend(attention, queries, {0, 1, 2, 3});
      for (int row = 0; row < 3 * attention.query_heads; ++row) {
        const int sequence = row / attention.query_heads;
        ASSERT_LE(batch.error(attention, sequence, batch.lengths[sequence] - 1, row % attention.query_heads,
                              &queries[row * kKvLatentSize], &out[row * 512], -INFINITY),
                  1);
      }
    }
  }
}

TEST_P(Cache, ALatentHeadsRotaryChannelsMayBeOfAnyScale) {
  for (const int exponent : {-30, 12, 30}) {
    Mirror mirror({kKvLatentSize, 512}, 4, 0, queue);
    Values both = values_of(Kind::gaussian, 64 * 2 * mirror.width, 1);
    for (std::size_t at = 0; at < both.size(); ++at) {
      if (at % kKvLatentSize >= 512) both[at] = to_bf16(std::ldexp(to_float(both[at]), exponent));
    }
    EXPECT_THAT(mirror.append(slots_from(0, 64), both), ::testing::Each(0));
    EXPECT_EQ(mirror.read_back(), Slots{});
  }
}

TEST_P(Cache, AppendingInsideAttentionGivesTheSameCacheAndOutputs) {
  for (const KvHeadSize size : kKvHeadSizes) {
    const int group = size.keys == 96 ? 20 : 3;  // With 20, two warps read each page.
    std::array batches{Batch(size, {70, 21, 40, 33}, Kind::patched, queue),
                       Batch(size, {70, 21, 40, 33}, Kind::patched, queue)};
    for (Batch& batch : batches) batch.lengths = {58, 0, 28, 21};
    const Batch& apart = batches[0];
    const int width = apart.mirror.width;
    for (unsigned step = 0; step < 12 && !HasFailure(); ++step) {
      for (Batch& batch : batches) {
        for (int& length : batch.lengths) ++length;
      }
      // The last sequence appends nothing, as padding does.
      const Slots slots{apart.slot(0, apart.lengths[0] - 1), apart.slot(1, apart.lengths[1] - 1),
                        apart.slot(2, apart.lengths[2] - 1), -1};
      const Values both = values_of(step % 5 == 3 ? Kind::outliers : Kind::patched, 8 * width, step);
      const Values queries = values_of(Kind::gaussian, 4 * group * width, step);
      const KvAttention attention{.query_heads = kHeads * group, .window = step % 2 == 0 ? 0 : 20};
      const OnQueue source(both, queue);
      const OnQueue places(slots, queue);
      const Values out = batches[1].attend(attention, queries, {0, 1, 2, 3, 4}, {},
                                           {source.data(), source.data() + width, places.span(), 2 * width, 2 * width});
      batches[0].mirror.append(slots, both);
      EXPECT_TRUE(out == apart.attend(attention, queries, {0, 1, 2, 3, 4})) << "head size " << size.keys;
    }
    Mirror& fused = batches[1].mirror;
    std::tie(fused.keys, fused.values, fused.filled) =
        std::tie(apart.mirror.keys, apart.mirror.values, apart.mirror.filled);
    EXPECT_EQ(fused.read_back(), Slots{});
    EXPECT_EQ(fused.status().used, apart.mirror.status().used);
  }
}

TEST_P(Cache, WithFixedSplitsASequenceGetsTheSameBitsInAnyBatch) {
  for (const KvHeadSize size : kOneOfEachDivision) {
    std::vector<int> lengths{300, 500, 90};
    lengths.resize(12, 1);  // Merging so many takes several waves of blocks.
    std::vector<int> starts(lengths.size() + 1);
    std::iota(starts.begin(), starts.end(), 0);
    Batch batch(size, lengths, Kind::gaussian, queue);
    const KvAttention attention{.query_heads = 8 * kHeads, .splits = 19};
    const Values queries = values_of(Kind::gaussian, 8 * lengths.size() * batch.mirror.width, 1);
    const Values among_others = batch.attend(attention, queries, starts);
    batch.lengths = {300};
    const Values alone = batch.attend(attention, {queries.begin(), queries.begin() + 8 * batch.mirror.width}, {0, 1});
    EXPECT_TRUE(std::equal(alone.begin(), alone.end(), among_others.begin())) << "head size " << size.keys;
  }
}

TEST_P(Cache, WithOneSplitAQueryGetsTheSameBitsInAPromptAndAlone) {
  for (int trial = 0; trial < 2 * std::ssize(kOneOfEachDivision); ++trial) {
    Batch batch(kOneOfEachDivision[trial / 2], {5, 90}, Kind::patched, queue);
    const int window = trial % 2 * 21;
    const int width = 3 * batch.mirror.width;
    const Values queries = values_of(Kind::gaussian, 41 * width, 1);
    KvAttention attention{.query_heads = 3 * kHeads, .query_tokens = 40, .window = window, .splits = 1};
    const Values together = batch.attend(attention, queries, {0, 1, 41});
    attention.query_tokens = 1;
    for (const int query : {1, 14, 15, 40}) {
      batch.lengths[1] = 50 + query;
      const Values alone =
          batch.attend(attention, {&queries[query * width], &queries[query * width] + width}, {0, 0, 1});
      EXPECT_TRUE(std::equal(alone.begin(), alone.end(), &together[query * alone.size()]))
          << "trial " << trial << ", query " << query;
    }
  }
}

TEST(CacheOnCpu, RangesAreEvenAndHoldEveryPageOnce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int> lengths(1 + random() % (trial % 2 == 0 ? 5 : 150));
    std::vector<int> starts{0};
    for (int& length : lengths) {
      length = static_cast<int>(random() % (2 << random() % 16));
      starts.push_back(starts.back() + static_cast<int>(random() % 4));
    }
    const kv::Attention attention{{.sequences = static_cast<int>(lengths.size()),
                                   .table_pages = 1 << 12,
                                   .lengths = lengths.data(),
                                   .query_tokens = 3,
                                   .query_starts = starts.data(),
                                   .window = trial % 5 == 0 ? 100 : 0,
                                   .splits = trial % 7 == 0 ? 3 : 0},
                                  {},
                                  1};
    const auto ranges = kv::Ranges::of(attention, 1 + static_cast<int>(random() % 300));
    std::vector<std::vector<std::pair<int, kv::Segment>>> found(lengths.size());
    int most_pages = 0;
    for (int range = 0; range < ranges.count; ++range) {
      kv::RangeCursor cursor = ranges.cursor(attention, range);
      int pages = 0;
      for (kv::Segment segment{}; (segment = cursor.next(attention)).sequence >= 0;) {
        found[segment.sequence].emplace_back(range, segment);
        pages += segment.end_page - segment.first_page;
      }
      most_pages = std::max(most_pages, pages);
    }
    int total = 0;
    for (int index = 0; index < attention.sequences; ++index) {
      const kv::SequenceView sequence = attention.sequence(index);
      const kv::RangeSpan span = ranges.span(attention, index);
      ASSERT_EQ(std::ssize(found[index]), span.count) << "trial " << trial;
      ASSERT_EQ(span.count > 0, sequence.queries > 0);
      int page = sequence.first_page;
      for (int part = 0; part < span.count; ++part) {
        const auto& [range, segment] = found[index][part];
        ASSERT_EQ(range, span.first + part);
        ASSERT_EQ(segment.first_page, page);
        ASSERT_EQ(segment.is_whole, span.count == 1);
        page = segment.end_page;
      }
      ASSERT_TRUE(span.count == 0 || page == sequence.end_page);
      total += kv::steps_of(sequence);
    }
    EXPECT_TRUE(attention.splits > 0 || most_pages <= ceil_div(total, ranges.count)) << "trial " << trial;
  }
}

TEST(CacheOnCpu, RefusesToAppendInsideAttentionWhereAGpuWouldRace) {
  Batch batch({64, 64}, {16, 17}, Kind::gaussian, {});
  const Values values = values_of(Kind::gaussian, 2 * batch.mirror.width, 1);
  const auto append = [&](const Slots& slots) {
    return batch.attend({.query_heads = kHeads}, values, {0, 1, 2}, {}, {values.data(), values.data(), slots});
  };
  expect_refusal([&] { append({batch.slot(0, 14), -1}); }, "is not the place of query 0 of sequence 0");
  batch.table[batch.table_pages] = batch.table[0];
  expect_refusal([&] { append({batch.slot(0, 15), -1}); }, "to which sequence 0 appends");
}

TEST(CacheOnCpu, RefusesBadCallsByName) {
  Mirror mirror(64, 2, 0, {});
  expect_refusal([] { kv_page_bytes(8, 72); }, "no head size of 72, but only 64, 80, 96");
  expect_refusal([] { kv_page_bytes(8, 128, 64); }, "no head size of 128 with values of 64");
  expect_refusal([&] { mirror.append({32}, Kind::zeros); }, "a page's number is 2");
  expect_refusal([&] { mirror.append({0, 16, 1}, Kind::zeros); }, "page 0 is written, and named again");
  expect_refusal([&] { mirror.copy(1, 1); }, "page 1 is written, and named again");
  expect_refusal([&] { kv_attend(mirror.cache, {.query_heads = 3}, {}, {}); }, "3 query heads cannot share 2");
  expect_refusal([&] { kv_attend(mirror.cache, {.query_heads = 2, .sequences = 1, .table_pages = 1}, {}, {}); },
                 "queries is null");
  mirror.cache.pages = mirror.cache.pages.subspan(16);
  expect_refusal([&] { mirror.append({0}, Kind::zeros); }, "not one or more pages");
}

TEST(CacheOnCpu, WorksThroughTheCApi) {
  Mirror mirror(64, 2, 2 * kHeads, {});
  const welter_queue queue{WELTER_CPU, 1, nullptr};
  welter_kv_cache cache{mirror.pages.data(), 0, mirror.pool.data(), 0, kHeads, 64, 0, 0};
  ASSERT_EQ(welter_kv_cache_bytes(kHeads, 64, 2, 2 * kHeads, &cache.pages_bytes, &cache.pool_bytes), WELTER_OK);
  const Values keys = values_of(Kind::gaussian, mirror.width, 1);
  const Values values = values_of(Kind::outliers, mirror.width, 2);
  const std::int64_t slot = 0;
  const Pages numbers{0, 1};
  const welter_kv_tokens tokens{keys.data(), values.data(), &slot, 1, 0, 0, nullptr};
  ASSERT_EQ(welter_kv_append(&cache, &tokens, &queue), WELTER_OK);
  ASSERT_EQ(welter_kv_copy_pages(&cache, &numbers[0], &numbers[1], 1, &queue), WELTER_OK);
  ASSERT_EQ(welter_kv_release_pages(&cache, &numbers[0], 1, &queue), WELTER_OK);
  ASSERT_EQ(welter_kv_read_pages(&cache, &numbers[1], 1, mirror.keys.data(), mirror.values.data(), &queue), WELTER_OK);
  EXPECT_TRUE(std::equal(keys.begin(), keys.end(), mirror.keys.begin()));
  welter_kv_pool pool{};
  ASSERT_EQ(welter_kv_pool_status(&cache, &queue, &pool), WELTER_OK);
  EXPECT_EQ(pool.used, kHeads);

  Values out(mirror.width);
  welter_kv_attention attention{keys.data(), out.data(), kHeads, 1, &numbers[1], 1, &numbers[1], 1, {},
                                0,           0,          0,      0, {},          0};
  std::size_t workspace_bytes = 1;
  ASSERT_EQ(welter_kv_attention_workspace_bytes(&cache, &attention, WELTER_CPU, &workspace_bytes), WELTER_OK);
  ASSERT_EQ(welter_kv_attend(&cache, &attention, nullptr, workspace_bytes, &queue), WELTER_OK);
  EXPECT_EQ(out, values);
  EXPECT_EQ(welter_kv_attend(nullptr, &attention, nullptr, 0, &queue), WELTER_FAILED);
  EXPECT_STREQ(welter_last_error(), "cache is NULL");
}

#ifdef WELTER_HAS_CUDA
using CacheOnGpu = GpuTest;

TEST_F(CacheOnGpu, WritesTheCpusBytesAndSkipsMissingPages) {
  Mirror here(128, 8, 0, {});
  Mirror there(128, 8, 0, queue);
  for (Mirror* mirror : {&here, &there}) mirror->append(slots_from(0, 100), Kind::patched);
  EXPECT_THAT(there.append({128, 129}, Kind::gaussian), ::testing::Each(1));
  EXPECT_TRUE(here.pages.download() == there.pages.download());
}

TEST_F(CacheOnGpu, AGraphAppendsAndAttends) {
  const cuda::DeviceGuard guard(queue.device);
  const cuda::OwnedStream stream = cuda::create_stream(cudaStreamNonBlocking);
  const Queue side{queue.device, stream.get()};
  const Mirror mirror(128, 1, 2 * kHeads, side);
  const Values values = values_of(Kind::outliers, mirror.width, 1);
  const OnQueue token(values, side);
  const OnQueue out(Values(mirror.width), side);
  const OnQueue slots(Slots{0}, side);
  const OnQueue numbers(Pages{0, 1}, side);
  const KvAttention attention{token.data(), out.data(), kHeads, 1, numbers.data(), 1, numbers.data() + 1};
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cuda::check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), "starting a capture");
  kv_append(mirror.cache, {token.data(), token.data(), slots.span()}, side);
  kv_attend(mirror.cache, attention, {}, side);
  cuda::check(cudaStreamEndCapture(stream.get(), &graph), "ending a capture");
  EXPECT_EQ(mirror.status().used, 0) << "a kernel escaped the capture";
  cuda::check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
  for (int replay = 0; replay < 2; ++replay) cuda::check(cudaGraphLaunch(executable, stream.get()), "replaying");
  EXPECT_EQ(out.download(), values);
  EXPECT_EQ(mirror.status().used, 2 * kHeads);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
}
#endif

}  // namespace
}  // namespace welter::testing
