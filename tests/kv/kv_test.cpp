#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "base/bf16.hpp"
#include "kv/parts.hpp"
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
  Mirror(int head_size, int page_count, int entries, const Queue& on, bool is_dirty = false)
      : queue(on),
        width(kHeads * head_size),
        pages(values_of(is_dirty ? Kind::noise : Kind::zeros, page_count * kv_page_bytes(kHeads, head_size) / 2, 9),
              on),
        pool(Values(kv_pool_bytes(head_size, entries) / 2), on),
        cache{std::as_writable_bytes(pages.span()), std::as_writable_bytes(pool.span()), kHeads, head_size},
        keys(page_count * 16 * width),
        values(keys),
        filled(page_count) {}

  /// Each token of `both` is its keys and then its values. Returns which tokens were lost.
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
      std::copy_n(&both[(2 * token + 1) * width], width, &values[slots[token] * width]);
    }
    return were_lost;
  }

  std::vector<std::uint8_t> append(const Slots& slots, Kind kind) {
    return append(slots, values_of(kind, slots.size() * 2 * width, ++seed));
  }

  void copy(int from, int to) {
    kv_copy_pages(cache, OnQueue(Pages{from}, queue).span(), OnQueue(Pages{to}, queue).span(), queue);
    for (Values* array : {&keys, &values})
      std::copy_n(&(*array)[from * 16 * width], 16 * width, &(*array)[to * 16 * width]);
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
    const OnQueue<Bf16> outputs[2] = {{Values(keys.size()), queue}, {Values(keys.size()), queue}};
    kv_read_pages(cache, OnQueue(all_pages(), queue).span(), outputs[0].data(), outputs[1].data(), queue);
    const Values read[2] = {outputs[0].download(), outputs[1].download()};
    Slots lost;
    for (int slot = 0; slot < 16 * std::ssize(filled); ++slot) {
      for (int sheet = 0; sheet < 2 * kHeads && slot % 16 < filled[slot / 16]; ++sheet) {
        const int at = slot * width + sheet / 2 * cache.head_size;
        const std::span actual(&read[sheet % 2][at], cache.head_size);
        if (std::equal(actual.begin(), actual.end(), &(sheet % 2 == 0 ? keys : values)[at])) continue;
        if (std::ranges::count(actual, kNan) != cache.head_size) {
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
  int width;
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
  Batch(int head_size, const std::vector<int>& sequence_lengths, Kind kind, const Queue& queue, int entries = 1000)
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
                              const std::vector<float>& sinks = {}) const {
    const Queue& queue = mirror.queue;
    const OnQueue queries_there(queries, queue);
    const OnQueue out(Values(queries.size(), 0x7777), queue);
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
    kv_attend(mirror.cache, attention, std::as_writable_bytes(workspace.span()), queue);
    return out.download();
  }

  /// The largest error of one query against float64, as a share of what rounding weights and outputs to BF16 allows.
  [[nodiscard]] double error(const KvAttention& attention, int sequence, int position, int head, const Bf16* query,
                             const Bf16* out, double sink) const {
    const int size = mirror.cache.head_size;
    const int first = attention.window > 0 ? std::max(0, position - attention.window + 1) : 0;
    std::vector<double> sums(size);
    std::vector<double> magnitudes(size);
    double total = std::exp(sink);
    for (int token = first; token <= position; ++token) {
      const int at = slot(sequence, token) * mirror.width + head / (attention.query_heads / kHeads) * size;
      double score = 0;
      for (int channel = 0; channel < size; ++channel) {
        score += double{to_float(query[channel])} * to_float(mirror.keys[at + channel]);
      }
      score *= attention.scale != 0 ? attention.scale : 1 / std::sqrt(size);
      const double weight =
          std::exp(attention.soft_cap > 0 ? attention.soft_cap * std::tanh(score / attention.soft_cap) : score);
      total += weight;
      for (int channel = 0; channel < size; ++channel) {
        sums[channel] += weight * to_float(mirror.values[at + channel]);
        magnitudes[channel] += weight * std::abs(to_float(mirror.values[at + channel]));
      }
    }
    double worst = 0;
    if (total == 0) total = 1;
    for (int channel = 0; channel < size; ++channel) {
      const double allowed = (std::abs(sums[channel]) + magnitudes[channel]) / total / 250 + 1e-37;
      const double share = std::abs(to_float(out[channel]) - sums[channel] / total) / allowed;
      worst = std::isnan(share) ? INFINITY : std::max(worst, share);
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
  for (const int head_size : {64, 128, 256}) {
    const int tokens = 65536 / (2 * kHeads * head_size);
    Mirror mirror(head_size, tokens / 16, tokens, queue);
    Values patterns(65536);
    std::iota(patterns.begin(), patterns.end(), 0);
    for (int round = 0; round < 2; ++round) {
      mirror.append(slots_from(0, tokens), patterns);
      EXPECT_EQ(mirror.read_back(), Slots{});
      std::ranges::shuffle(patterns, std::mt19937(1));
    }
  }
}

TEST_P(Cache, HoldsOrdinaryValuesInUnder12Point2Bits) {
  constexpr int kPages = 50;
  Mirror mirror(128, kPages, 2 * kHeads * kPages / 100, queue);
  EXPECT_LE(8.0 * (mirror.cache.pages.size() + mirror.cache.pool.size()) / (2 * mirror.keys.size()), 12.2);
  for (const Kind kind : {Kind::gaussian, Kind::zeros}) {
    mirror.append(slots_from(0, 16 * kPages), kind);
    EXPECT_EQ(mirror.read_back(), Slots{});
    EXPECT_EQ(mirror.status().used, 0);
  }
}

TEST_P(Cache, SurvivesAnyOrderOfAppendsRewritesCopiesAndReleases) {
  constexpr int kPages = 4;
  for (const int head_size : {64, 128, 256}) {
    Mirror mirror(head_size, kPages, 2 * kHeads * kPages, queue, true);
    std::mt19937 random(head_size);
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
  for (int trial = 0; trial < 36; ++trial) {
    const int size = 64 << trial % 3;
    const auto kind = static_cast<Kind>(trial / 3 % 3);
    const Batch batch(size, {pick({0, 1, 2, 16}), pick({17, 47, 64}), trial % 4 == 0 ? 421 : 150}, kind, queue);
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
        worst = std::max(worst, batch.error(attention, sequence, position, head, &queries[row * size], &out[row * size],
                                            sinks.empty() ? -INFINITY : sinks[head]));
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
  const Batch batch(64, lengths, Kind::gaussian, queue);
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
  Batch batch(128, {40, 40, 40, 40}, Kind::gaussian, queue, 0);
  batch.mirror.append({batch.slot(1, 39)}, Kind::noise);
  batch.table[2 * batch.table_pages] = -1;
  batch.lengths[3] = 16 * batch.table_pages + 1;
  const Values queries = values_of(Kind::gaussian, 8 * batch.mirror.width, 1);
  for (const int splits : {1, 2}) {
    const auto nans = [&](int window) {
      const KvAttention attention{.query_heads = kHeads, .query_tokens = 2, .window = window, .splits = splits};
      const Values out = batch.attend(attention, queries, {0, 2, 4, 6, 8});
      std::vector<int> counts(8);
      for (std::size_t at = 0; at < out.size(); ++at) counts[at / batch.mirror.width] += std::isnan(to_float(out[at]));
      return counts;
    };
    EXPECT_THAT(nans(0), ::testing::ElementsAre(0, 0, 0, 256, 256, 256, 256, 256));
    EXPECT_THAT(nans(20), ::testing::ElementsAre(0, 0, 0, 256, 0, 0, 256, 256));
  }
}

TEST_P(Cache, HiddenLossesAreFinite) {
  Batch batch(128, {40, 3}, Kind::outliers, queue, 0);
  batch.mirror.cache.hides_losses = true;
  const Values queries = values_of(Kind::gaussian, 2 * batch.mirror.width, 1);
  for (const Bf16 value : batch.attend({.query_heads = kHeads}, queries, {0, 1, 2})) {
    ASSERT_TRUE(std::isfinite(to_float(value)));
  }
  EXPECT_GT(batch.mirror.status().refusals, 0);
}

/// The parts of each sequence, after checking that the slots hold every part once and that the merge can find them.
std::vector<int> parts_of(const std::vector<int>& lengths, int splits = 0) {
  kv::AttentionJob job{{.sequences = static_cast<int>(lengths.size()), .table_pages = 1 << 16, .splits = splits}, {}};
  const kv::Cutter cutter(job, 33, 4);
  std::vector<int> counts(lengths.size());
  int cut = 0;
  for (int slot = 0; slot < cutter.slots(); ++slot) {
    const kv::SequenceParts part = cutter.at_slot(lengths.data(), slot);
    if (part.sequence < 0) continue;
    EXPECT_EQ(slot - part.first_slot, counts[part.sequence]++);
    if (part.parts == 1 || slot != part.first_slot) continue;
    EXPECT_THAT(cutter.cut_sequence(lengths.data(), cut++), ::testing::FieldsAre(part.sequence, part.parts, slot));
    EXPECT_EQ(cutter.at_slot(lengths.data(), slot + part.parts - 1).sequence, part.sequence);
    EXPECT_LE(slot + part.parts, cutter.cut_slots());
  }
  EXPECT_THAT(counts, ::testing::Each(::testing::Gt(0)));
  EXPECT_LT(cutter.cut_sequence(lengths.data(), cut).sequence, 0);
  return counts;
}

TEST(CacheOnCpu, CutsEachSequenceByItsShareOfTheWork) {
  EXPECT_THAT(parts_of({32768}), ::testing::ElementsAre(33));
  EXPECT_THAT(parts_of({200, 0}), ::testing::ElementsAre(1, 1));
  EXPECT_THAT(parts_of({100, 100000, 0, 50000}), ::testing::ElementsAre(1, 21, 1, 10));
  EXPECT_THAT(parts_of({100, 100000}, 3), ::testing::ElementsAre(3, 3));
  EXPECT_THAT(parts_of(std::vector(32, 8000)), ::testing::Each(1));
  EXPECT_THAT(parts_of(std::vector(24, 8192)), ::testing::Each(1));
  EXPECT_THAT(parts_of(std::vector(22, 8192)), ::testing::Each(4));
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<int> lengths(1 + random() % (trial % 2 == 0 ? 40 : 150));
    for (int& length : lengths) length = static_cast<int>(random() % (2 << random() % 18));
    parts_of(lengths);
  }
}

TEST(CacheOnCpu, StartsLongerSequencesFirstIfTheyTakeSeveralWaves) {
  std::mt19937 random(2);
  for (const int sequences : {100, 128, 512}) {
    std::vector<int> lengths(sequences);
    for (int& length : lengths) length = random() % 8 == 0 ? 0 : static_cast<int>(random() % 1000);
    ASSERT_THAT(parts_of(lengths), ::testing::Each(1));
    const kv::Cutter cutter({{.sequences = sequences, .table_pages = 1 << 16}, {}}, 16, 4);
    int shortest = 1000;
    for (int slot = 0; slot < sequences; ++slot) {
      const int length = lengths.at(cutter.at_slot(lengths.data(), slot).sequence);
      EXPECT_LT(length, shortest + 350);
      shortest = std::min(shortest, length);
    }
  }
}

TEST(CacheOnCpu, RefusesBadCallsByName) {
  Mirror mirror(64, 2, 0, {});
  expect_refusal([] { kv_page_bytes(8, 96); }, "head size of 64, 128 or 256, not 96");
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
