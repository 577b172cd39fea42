// Budgets, plans and the search for one. None of them needs a GPU.
#include <gmock/gmock.h>

#include <cmath>
#include <random>
#include <thread>

#include "load/budget.hpp"
#include "support/checkpoints.hpp"
#include "support/imagined.hpp"
#include "tune/plan_file.hpp"
#include "tune/tune.hpp"

namespace welter::testing {
namespace {

using ::testing::HasSubstr;

TEST(Budget, ReadsAmountsAsPeopleWriteThem) {
  EXPECT_EQ(parse_bytes("11GiB"), std::int64_t{11} << 30);
  EXPECT_EQ(parse_bytes("1.5 gb"), 1'500'000'000);
  EXPECT_EQ(parse_bytes("4096"), 4096);
  for (const char* text : {"", "GiB", "11G", "-1GB", "0", "nan", "inf", "1e30", "1,5GB", "11GiB more"}) {
    EXPECT_THAT(failure_of([&] { parse_bytes(text); }), HasSubstr("not an amount of memory")) << text;
  }
}

TEST(Budget, IsMetWithLessThanOneMatrixToSpare) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<MatrixSizes> matrices(1 + random() % 40);
    std::int64_t least = 1000;
    std::int64_t most = 1000;
    std::int64_t largest_saving = 0;
    for (MatrixSizes& sizes : matrices) {
      const auto bytes = static_cast<std::int64_t>(1000 + random() % 4'000'000'000);
      sizes = {bytes, bytes / 100 * static_cast<std::int64_t>(85 + random() % 20), random() % 8 != 0};
      least += std::min(sizes.palette_bytes, sizes.huffman_bytes);
      most += sizes.palette_bytes;
      largest_saving = std::max(largest_saving, sizes.palette_bytes - sizes.huffman_bytes);
    }
    for (const std::int64_t budget : {least, least + static_cast<std::int64_t>(random() % (most - least + 1)), most}) {
      const std::vector<Layout> layouts = choose_layouts(matrices, 1000, budget);
      std::int64_t used = 1000;
      for (std::size_t index = 0; index < matrices.size(); ++index) {
        used += layouts[index] == Layout::huffman ? matrices[index].huffman_bytes : matrices[index].palette_bytes;
      }
      ASSERT_LE(used, budget);
      ASSERT_GE(used, budget == most ? most : budget - largest_saving);
    }
    ASSERT_THAT(failure_of([&] { choose_layouts(matrices, 1000, least - 1); }),
                HasSubstr("the least that would do is " + std::to_string(least) + " bytes"));
  }
}

TEST(Budget, TakesLookUpsFirstAndThenInterleaves) {
  std::vector<MatrixSizes> matrices(10, {100, 90});
  matrices.back().is_multiplied = false;
  const auto pattern = [&](std::int64_t budget) {
    std::string letters;
    for (const Layout layout : choose_layouts(matrices, 0, budget)) letters += layout_name(layout).front();
    return letters;
  };
  EXPECT_EQ(pattern(990), "ppppppppph");
  EXPECT_EQ(pattern(960), "hpphpphpph");
}

class Plans : public ::testing::Test {
 protected:
  /// Each of `hard`'s candidates at some token count.
  [[nodiscard]] Plan varied_plan() const {
    Plan plan{gpu.name};
    PlanKey key = PlanKey::of(hard, 256);
    EXPECT_GT(hard_choices.size(), 1);
    for (const Choice& choice : hard_choices) {
      plan.choices[key] = choice;
      ++key.out_features;
    }
    plan.choices[PlanKey::of(easy, 3)] = candidate_choices(easy, 3, gpu).at(1);
    return plan;
  }

  TuneReport tune_with(const StepTimer& timer, double seconds = 1000, std::size_t scratch = kMostScratchBytes) {
    const Step step{256, {easy, hard, easy, hard}};
    return tune({&step, 1}, gpu, timer, {path, seconds, scratch});
  }

  [[nodiscard]] bool has(const Plan& plan, const MatrixInfo& info, const Choice& choice) const {
    return plan.find(info, 256, gpu) == choice;
  }

  const GpuProperties gpu = h100();
  const MatrixInfo easy = matrix(Layout::palette, 4096, 4096, 64);
  const MatrixInfo hard = matrix(Layout::huffman, 14336, 4096, 3000);
  const std::vector<Choice> easy_choices = candidate_choices(easy, 256, gpu);
  const std::vector<Choice> hard_choices = candidate_choices(hard, 256, gpu);
  const TemporaryFolder folder;
  const std::filesystem::path path = folder / "plans/plan.json";
};

TEST_F(Plans, SurviveTheirFilesAndAWindowsEditor) {
  write_plan(varied_plan(), path);
  EXPECT_TRUE(read_plan(path) == varied_plan());
  std::string edited = "\xef\xbb\xbf";
  for (const char letter : read_file(path)) edited += letter == '\n' ? "\r\n" : std::string(1, letter);
  write_file(path, edited);
  EXPECT_TRUE(read_plan(path) == varied_plan());
}

TEST_F(Plans, ApplyToABucketOfTokensAndToMatricesThatFit) {
  const Plan plan = varied_plan();
  for (const int tokens : {2, 3, 4, 5}) EXPECT_EQ(plan.find(easy, tokens, gpu).has_value(), tokens == 3 || tokens == 4);
  EXPECT_FALSE(plan.find(matrix(Layout::huffman, 4096, 4096, 64), 4, gpu));
  EXPECT_FALSE(plan.find(matrix(Layout::palette, 4096, 4096, 1 << 17), 4, gpu));
}

TEST_F(Plans, GiveEachCountTheRangeThatWasLastSetForIt) {
  constexpr int kMostTokens = 40;
  const MatrixInfo matrices[] = {hard, matrix(Layout::huffman, 4096, 4096, 3000)};
  std::mt19937 random(1);
  std::uniform_int_distribution count(1, kMostTokens);
  Plan plan{gpu.name};
  std::optional<Choice> expected[2][kMostTokens + 2];
  for (int edit = 1; edit <= 200; ++edit) {
    const std::size_t which = random() % 2;
    const auto [first, last] = std::minmax({count(random), count(random)});
    const PlanKey key = PlanKey::of(matrices[which], 1).between(first, last);
    std::optional<Choice> choice;
    plan.erase(key);
    if (random() % 4 != 0) plan.choices[key] = choice.emplace(Choice{{.pipeline = Pipeline::full_decode}, edit});
    std::fill(expected[which] + first, expected[which] + last + 1, choice);
    write_plan(plan, path);
    ASSERT_TRUE(read_plan(path) == plan);
    for (int tokens = 1; tokens <= kMostTokens + 1; ++tokens) {
      for (const int each : {0, 1}) ASSERT_EQ(plan.find(matrices[each], tokens, gpu), expected[each][tokens]) << tokens;
    }
  }
}

TEST_F(Plans, WhoseRangesOverlapAreRefused) {
  const PlanKey key = PlanKey::of(hard, 16);
  const Choice choice{{.pipeline = Pipeline::full_decode}};
  for (int first = 7; first <= 18; ++first) {
    for (int last = first; last <= 18; ++last) {
      if (key.between(first, last) == key) continue;
      write_plan({gpu.name, {{key, choice}, {key.between(first, last), choice}}}, path);
      if (last < 9 || first > 16) {
        EXPECT_EQ(read_plan(path).choices.size(), 2);
      } else {
        EXPECT_THAT(failure_of([&] { read_plan(path); }), HasSubstr(std::to_string(std::max(first, 9)) + " tokens"));
      }
    }
  }
}

TEST_F(Plans, StayAtVersion1UntilTheyNeedARange) {
  Plan plan = varied_plan();
  write_plan(plan, path);
  EXPECT_THAT(read_file(path), ::testing::AllOf(HasSubstr(R"("version": 1)"), ::testing::Not(HasSubstr("first_"))));
  plan.erase(PlanKey::of(easy, 3).between(3, 3));
  write_plan(plan, path);
  EXPECT_THAT(read_file(path), ::testing::AllOf(HasSubstr(R"("version": 2)"), HasSubstr(R"("first_tokens": 4)")));
}

TEST_F(Plans, NameTheFieldThatIsWrong) {
  const std::string entry =
      R"({"layout": "palette", "out_features": 512, "in_features": 512, "pipeline": "direct", "kernel": "mma",
          "tile_rows": 64, "tile_tokens": 8, "split": 1, "stages": 2, "blocks": 0, "activation_stages": 0,
          "multicast": false})";
  const std::string good = R"({"version": 1, "gpu": "H100", "buckets": [{"tokens": 8, "matrices": [)" + entry + "]}]}";
  write_file(path, good);
  ASSERT_EQ(read_plan(path).choices.size(), 1);
  const std::array<std::string, 3> edits[] = {
      {R"("version": 1)", R"("version": 3)", "version is 3, and this release reads up to 2"},
      {R"("tokens": 8)", R"("first_tokens": 7, "tokens": 8)", "buckets[0].first_tokens needs version 2"},
      {R"(1, "gpu": "H100", "buckets": [{)", R"(2, "gpu": "H100", "buckets": [{"first_tokens": 9, )",
       "first_tokens must be a whole number from 1 to 8"},
      {R"("gpu": "H100", )", "", "gpu is missing"},
      {R"("tokens": 8)", R"("tokens": 6)", "buckets[0].tokens must be a power of two"},
      {R"("split": 1)", R"("split": "1")", "buckets[0].matrices[0].split must be a whole number"},
      {R"("split": 1)", R"("split": 18446744073709551615)", "split must be a whole number"},
      {R"("split": 1)", R"("split": 1, "split": 2)", "split is given twice"},
      {R"("split": 1)", R"("split": 1, "\u001b[2J": 1)", "matrices[0].\\x1b[2J is not a field"},
      {R"("stages": 2)", R"("stages": 99)", "in buckets[0].matrices[0], stages must be from 2"},
      {R"("direct")", R"("exponent-decode")", "pipeline needs the huffman layout"},
      {R"("palette")", R"("pallet")", "layout is wrong: unknown layout"},
      {"false", "0", "multicast must be true or false"},
      {entry, entry + "," + entry, "matrices[1] repeats"},
      {entry, "7", "matrices[0] must be an object"},
      {entry, std::string(100'000, '['), "nested too deeply"},
      {entry, std::string(5 << 20, ' '), "over 4 MiB"},
      {"]}]}", "", "line 3"}};
  for (const auto& [from, to, message] : edits) {
    write_file(path, std::string(good).replace(good.find(from), from.size(), to));
    EXPECT_THAT(failure_of([&] { read_plan(path); }), ::testing::AllOf(HasSubstr("plan.json"), HasSubstr(message)));
  }
}

TEST_F(Plans, AreFoundInTheCacheAndIgnoredOnAnotherGpu) {
  setenv("XDG_CACHE_HOME", (folder / "cache").c_str(), 1);
  std::string warning;
  const auto warn = [&](const std::string& message) { warning += message; };
  EXPECT_TRUE(load_plan(gpu, {}, warn).choices.empty());
  write_plan(varied_plan(), cached_plan_path(gpu));
  EXPECT_TRUE(load_plan(gpu, {}, warn) == varied_plan());
  EXPECT_TRUE(load_plan(a100(), {}, warn).choices.empty());
  EXPECT_EQ(warning, "");
  EXPECT_TRUE(load_plan(a100(), cached_plan_path(gpu), warn).choices.empty());
  EXPECT_THAT(warning, HasSubstr(R"(tuned on "H100", and this is "A100")"));
  EXPECT_THAT(failure_of([&] { load_plan(gpu, path, warn); }), HasSubstr("No such file"));
}

TEST_F(Plans, TuningFindsAGainThatOnlyShowsOnceAnotherIsTaken) {
  const Choice& ahead = hard_choices.back();
  ASSERT_GT(ahead.decode_multiprocessors, 0);
  std::mt19937 random(1);
  // The larger matrix is swept first, when its best choice still loses.
  const TuneReport report = tune_with([&](const Plan& plan, std::int64_t /*tokens*/) {
    const bool first = has(plan, easy, easy_choices[3]);
    const double second = !has(plan, hard, ahead) ? 0 : first ? -0.1 : 0.05;
    return 1 - (first ? 0.1 : 0) + second + std::uniform_real_distribution(0.0, 0.001)(random);
  });
  const Plan saved = read_plan(path);
  EXPECT_TRUE(has(saved, easy, easy_choices[3]) && has(saved, hard, ahead));
  EXPECT_TRUE(report.steps[0].converged);
  EXPECT_NEAR(report.steps[0].untuned_seconds, 1, 0.002);
  EXPECT_NEAR(report.steps[0].tuned_seconds, 0.8, 0.002);
  EXPECT_THAT(to_json(report), HasSubstr("\"huffman 14336x4096\":\"" + describe(ahead, Layout::huffman)));
}

TEST_F(Plans, TuningDoesNotMistakeLuckOrDriftForAGain) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 10; ++trial) {
    double clock = 1;
    // Every entry costs a little, but a time is often off by more, and the GPU keeps getting faster.
    const TuneReport report = tune_with([&](const Plan& plan, std::int64_t /*tokens*/) {
      clock *= 0.998;
      return clock *
             (1 + 0.01 * static_cast<double>(plan.choices.size()) + std::normal_distribution(0.0, 0.01)(random));
    });
    EXPECT_TRUE(report.steps[0].choices.empty());
    EXPECT_EQ(report.steps[0].tuned_seconds, report.steps[0].untuned_seconds);
  }
}

TEST_F(Plans, TuningKeepsScratchWithinItsLimit) {
  const auto prefers_ahead = [&](const Plan& plan, std::int64_t /*tokens*/) {
    const auto choice = plan.find(hard, 256, gpu);
    if (!choice || choice->decode_multiprocessors == 0) return 1.0;
    return choice->schedule.pipeline == Pipeline::full_decode ? 0.5 : 0.9;
  };
  const std::size_t two_slots = 2 * scratch_bytes(hard, Pipeline::full_decode);
  EXPECT_EQ(tune_with(prefers_ahead, 1000, two_slots).steps[0].tuned_seconds, 0.5);
  EXPECT_EQ(tune_with(prefers_ahead, 1000, two_slots - 1).steps[0].tuned_seconds, 0.9);
  EXPECT_EQ(tune_with(prefers_ahead, 1000, 0).steps[0].tuned_seconds, 1.0);
  EXPECT_TRUE(read_plan(path).choices.empty());
}

TEST_F(Plans, TuningStopsAtItsTimeLimit) {
  const auto slow = [](const Plan& /*plan*/, std::int64_t /*tokens*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return 1.0;
  };
  const TunedStep step = tune_with(slow, 0.15).steps[0];
  EXPECT_FALSE(step.converged);
  EXPECT_LE(step.trials, 30);
}

TEST_F(Plans, TuningReplacesOnlyItsOwnEntries) {
  const auto steady = [](const Plan& /*plan*/, std::int64_t /*tokens*/) { return 1.0; };
  Plan expected = varied_plan();
  write_plan(expected, path);
  tune_with(steady);
  ASSERT_EQ(expected.choices.erase(PlanKey::of(hard, 256)), 1);
  EXPECT_TRUE(read_plan(path) == expected);

  expected.gpu = "A100";
  write_plan(expected, path);
  EXPECT_THAT(failure_of([&] { tune_with(steady); }), HasSubstr("holds a plan for \"A100\""));
  EXPECT_TRUE(read_plan(path) == expected);
  write_file(path, "notes");
  EXPECT_THAT(failure_of([&] { tune_with(steady); }), HasSubstr("not a valid plan"));
  EXPECT_EQ(read_file(path), "notes");
  const Step steps[] = {{3, {easy}}, {3, {easy}}};
  EXPECT_THAT(failure_of([&] { tune(steps, gpu, steady, {path}); }), HasSubstr("3 tokens are given twice"));
}

TEST_F(Plans, TuningSharesOutTheCountsBetweenTwoPowersOfTwo) {
  const auto winner = [&](std::int64_t tokens) { return candidate_choices(easy, tokens, gpu).at(tokens / 100 - 2); };
  const auto timer = [&](const Plan& plan, std::int64_t tokens) {
    return tokens != 350 && plan.find(easy, tokens, gpu) == winner(tokens) ? 0.5 : 1.0;
  };
  write_plan({gpu.name, {{PlanKey::of(easy, 1).between(200, 600), easy_choices[1]}}}, path);
  const Step steps[] = {{400, {easy}}, {300, {easy}}, {350, {easy}}};
  tune(steps, gpu, timer, {path});
  const PlanKey key = PlanKey::of(easy, 1);
  const Plan expected{gpu.name,
                      {{key.between(200, 256), easy_choices[1]},
                       {key.between(257, 300), winner(300)},
                       {key.between(351, 512), winner(400)},
                       {key.between(513, 600), easy_choices[1]}}};
  EXPECT_TRUE(read_plan(path) == expected);
}

}  // namespace
}  // namespace welter::testing
