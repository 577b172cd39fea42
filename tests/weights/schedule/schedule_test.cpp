#include <gmock/gmock.h>

#include <random>
#include <set>

#include "support/imagined.hpp"
#include "weights/schedule/cost_model.hpp"
#include "weights/schedule/launch_config.hpp"
#include "weights/schedule/rule.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

using namespace testing;
using ::testing::HasSubstr;

TEST(ScheduleRule, OffersOnlySchedulesThatTheGpuCanRun) {
  std::mt19937 random(1);
  const auto up_to_bits = [&](int bits) {
    const std::uint64_t end = std::uint64_t{2} << random() % bits;
    return static_cast<std::int64_t>(1 + random() % end);
  };
  for (int trial = 0; trial < 300; ++trial) {
    const std::int64_t out_features = up_to_bits(18);
    const MatrixInfo info =
        matrix(static_cast<Layout>(trial / 2 % 4), out_features, up_to_bits(16), trial % 2 * 6208 + 16);
    const std::int64_t tokens = up_to_bits(14);
    for (const GpuProperties& gpu : {h100(), h200(), a100(), rtx5090()}) {
      std::vector<Schedule> schedules = promising_schedules(info, tokens, gpu);
      ASSERT_FALSE(schedules.empty());
      EXPECT_EQ(schedules.front(), best_schedule(info, tokens, gpu));
      schedules.push_back(generation_of(gpu).grouped_schedule({info, tokens, gpu, 1}));
      for (const Schedule& schedule : schedules) {
        ASSERT_TRUE(pipeline_applies(info.layout, schedule.pipeline));
        if (schedule.pipeline == Pipeline::full_decode) continue;
        ASSERT_EQ(objection_to(info, schedule, gpu), std::nullopt) << gpu.name << describe(schedule, info.layout);
      }
    }
  }
}

TEST(ScheduleRule, AnswersARoundedQuestionAsItself) {
  std::mt19937 random(2);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 400; ++trial) {
    const int out_features = 1 + below(30000);
    const int in_features = 1 + below(30000);
    const MatrixInfo info = matrix(static_cast<Layout>(trial % 4), out_features, in_features, 16 * below(380));
    MatrixInfo rounded = representative(info);
    rounded.packed_bytes = info.packed_bytes;
    const std::int64_t tokens = 1 + below(trial % 3 == 0 ? 9000 : 600);
    for (const GpuProperties& gpu : {h100(), a100()}) {
      ASSERT_EQ(best_schedule(rounded, representative(tokens), gpu), best_schedule(info, tokens, gpu)) << trial;
      ASSERT_EQ(best_schedule_in_parts(rounded, representative(tokens), 1, gpu),
                best_schedule_in_parts(info, tokens, 1, gpu));
    }
  }
}

TEST(ScheduleRule, IsAskedFewQuestionsByAServer) {
  std::set<std::int64_t> counts;
  for (std::int64_t tokens = 513; tokens <= 8192; ++tokens) counts.insert(representative(tokens));
  EXPECT_EQ(counts.size(), 960);
  std::set<int> sizes;
  for (int tail_bytes = 880; tail_bytes < 1100; tail_bytes += 16) {
    sizes.insert(representative(matrix(Layout::huffman, 4096, 4096, tail_bytes)).max_tile_bytes);
  }
  EXPECT_LE(sizes.size(), 3);
}

TEST(ScheduleRule, GivesAGroupedProductNoNeedOfAWorkspace) {
  const MatrixInfo experts = matrix(Layout::palette, std::int64_t{8} * 64, 8192, 16);
  for (const GpuProperties& gpu : {h100(), a100()}) {
    for (const int groups : {1, 8}) {
      EXPECT_EQ(configure_launch(experts, 2, groups, generation_of(gpu).grouped_schedule({experts, 2, gpu, groups}))
                    .workspace_bytes(),
                0);
    }
  }
}

TEST(ScheduleRule, CutsFewExpertsIntoPartsOrElseIntoFinerRows) {
  const MatrixInfo experts = matrix(Layout::palette, std::int64_t{16} * 3072, 8192, 48);
  for (const GpuProperties& gpu : {h100(), h200()}) {
    EXPECT_GT(sm90().grouped_schedule({experts, 2, gpu, 16}).split, 1);
    const Schedule unsplit = sm90().grouped_schedule({experts, 2, gpu, 16, 1});
    EXPECT_EQ(unsplit.split, 1);
    EXPECT_EQ(unsplit.tile_rows, 64);
  }
}

TEST(ScheduleRule, WidensTheTileOfExpertsAsTheirTokensGrow) {
  const MatrixInfo experts = matrix(Layout::palette, std::int64_t{64} * 4096, 3072, 48);
  for (const GpuProperties& gpu : {h100(), h200()}) {
    for (int each = 1; each <= 1024; each *= 2) {
      const int width = sm90().grouped_schedule({experts, std::int64_t{64} * each, gpu, 64}).tile_tokens;
      EXPECT_GE(width, std::min(each, 256)) << each;
      EXPECT_LE(width, 16 + 4 * each) << each;
    }
  }
}

TEST(ScheduleRule, PaysForFewAbsentTokens) {
  for (const Layout layout : {Layout::palette, Layout::huffman}) {
    const MatrixInfo info = matrix(layout, 24576, 6144, 48);
    for (int tokens = 257; tokens < 2000; tokens += 37) {
      EXPECT_LT(round_up(tokens, best_schedule(info, tokens, h100()).tile_tokens), tokens * 1.13) << tokens;
    }
  }
}

TEST(ScheduleRule, GoesByACardsRatesAndNotByItsName) {
  const MatrixInfo info = matrix(Layout::palette, 24576, 6144, 48);
  const auto estimate = [&](const GpuProperties& gpu, int tokens) {
    return fitted_microseconds({info, tokens, gpu}, best_schedule(info, tokens, gpu));
  };
  GpuProperties fast_memory = h100();
  fast_memory.memory_gigabytes_per_second = h200().memory_gigabytes_per_second;
  EXPECT_EQ(estimate(fast_memory, 1), estimate(h200(), 1));
  EXPECT_LT(estimate(fast_memory, 1), 0.85 * estimate(h100(), 1));

  GpuProperties half = h200();
  half.clock_megahertz /= 2;
  EXPECT_GT(estimate(half, 2048), 1.9 * estimate(h200(), 2048));
  half.memory_gigabytes_per_second /= 2;
  for (const int tokens : {1, 50, 128, 700}) {
    EXPECT_EQ(best_schedule(info, tokens, half), best_schedule(info, tokens, h200())) << tokens;
  }
}

TEST(ScheduleRule, AddsInThePartsThatItIsAskedFor) {
  const MatrixInfo info = matrix(Layout::palette, 20000, 700, 48);
  for (const int tokens : {1, 100, 1000, 5000}) {
    for (int parts = 1; parts <= 6; ++parts) {
      const Schedule schedule = best_schedule_in_parts(info, tokens, parts, h100()).value();
      const cuda::Partition partition = configure_launch(info, tokens, 0, schedule).partition;
      EXPECT_EQ(partition.split, parts);
      EXPECT_TRUE(schedule.split != kStreamK || partition.chained);
    }
    EXPECT_EQ(best_schedule_in_parts(info, tokens, 7, h100()), std::nullopt);
  }
}

TEST(ScheduleRule, AddsInTheWorkspaceWhereClustersOfThatManyPartsWouldNotFit) {
  const MatrixInfo info = matrix(Layout::palette, 3328, 20480, 48);
  const Schedule schedule = best_schedule_in_parts(info, 160, 5, h200()).value();
  const LaunchConfig config = configure_launch(info, 160, 0, schedule);
  EXPECT_TRUE(schedule.adds_in_workspace);
  EXPECT_EQ(config.partition.cluster_blocks(), 1);
  EXPECT_EQ(config.partial_bytes,
            config.partition.blocks() * schedule.tile_rows * schedule.tile_tokens * sizeof(float));
  for (const Schedule& planned : promising_schedules(info, 160, h200())) EXPECT_FALSE(planned.adds_in_workspace);
}

TEST(ScheduleRule, KeepsClustersWithinASliceOfTheGpu) {
  const MatrixInfo info = matrix(Layout::palette, 512, 16384, 48);
  GpuProperties slice = h100();
  slice.multiprocessors = 16;
  for (slice.largest_cluster = 1; slice.largest_cluster <= 4; ++slice.largest_cluster) {
    for (const int tokens : {1, 4000}) {
      for (const Schedule& schedule : promising_schedules(info, tokens, slice)) {
        if (schedule.kernel != Kernel::wgmma || schedule.pipeline == Pipeline::full_decode) continue;
        EXPECT_LE(configure_launch(info, tokens, 0, schedule).partition.blocks_per_item(), slice.largest_cluster);
      }
    }
    const Schedule planned{Pipeline::direct, Kernel::wgmma, 8, 64, 5, 2, 2};
    EXPECT_THAT(std::string(objection_to(info, planned, slice).value()), HasSubstr("does not fit"));
  }
}

TEST(MmaKernel, HasASchedulePastTheLargestTailsWithinNinetyNineKilobytes) {
  std::mt19937 random(4);
  const auto up_to_bits = [&](int bits) { return static_cast<std::int64_t>(1 + random() % (2U << random() % bits)); };
  for (int trial = 0; trial < 120; ++trial) {
    const std::int64_t out_features = 4 * up_to_bits(15);
    const MatrixInfo info =
        matrix(static_cast<Layout>(trial / 2 % 4), out_features, up_to_bits(16), trial % 2 * 6208 + 16);
    const std::int64_t tokens = up_to_bits(14);
    const GpuProperties gpu = rtx5090();
    std::vector<Schedule> schedules = kernel_schedules({info, tokens, gpu}, sm80());
    ASSERT_FALSE(schedules.empty());
    schedules.push_back(ranked_schedules({info, tokens, gpu, 0, 1}, Pipeline::direct, sm80()).at(0));
    for (const Schedule& schedule : schedules) {
      const LaunchConfig config = configure_launch(info, tokens, 0, schedule);
      ASSERT_LE(config.shared.total_bytes, 99 << 10) << describe(schedule, info.layout);
      ASSERT_LE(config.workspace_bytes(), 32 << 20) << describe(schedule, info.layout);
      ASSERT_EQ(config.flag_bytes > 0, schedule.split != 1);
    }
    const Schedule grouped = sm80().grouped_schedule({info, tokens, gpu, 4});
    ASSERT_EQ(configure_launch(info, tokens, 4, grouped).workspace_bytes(), 0);
    // `GroupTiles` rounds the tokens of a wide tile up to this step.
    ASSERT_TRUE(!cuda::is_wide(grouped.tile_tokens) || grouped.tile_tokens % cuda::kExpertWidthStep == 0);
  }
}

// Stored plans may hold these schedules. An earlier kernel ran them wherever whole stages of tiles fitted. Today's
// rings are deeper for narrow tiles, so a tall and narrow one may no longer fit, and its entry then gives way to the
// rule.
TEST(MmaKernel, TakesTheSchedulesThatEarlierReleasesStored) {
  int taken = 0;
  for (int number = 0; number < 4 * 4 * 4 * 8 * 7; ++number) {
    const MatrixInfo info = matrix(static_cast<Layout>(number % 4), 4096, 4096, 944);
    const Schedule schedule{Pipeline::direct,           Kernel::mma,         8 << number / 4 % 4,
                            64 * (1 + number / 16 % 4), 1 + number / 64 % 8, 2 + number / 512};
    ASSERT_EQ(objection_to(info, schedule), std::nullopt) << describe(schedule, info.layout);
    const int weight_bytes = info.layout == Layout::dense ? 16384 : round_up(info.max_tile_bytes + 528, 128);
    const int stage_bytes = 256 * schedule.tile_tokens + schedule.tile_rows / 64 * weight_bytes;
    for (const GpuProperties& gpu : {a100(), rtx5090()}) {
      if (1024 + info.table_bytes + std::int64_t{schedule.stages} * stage_bytes > gpu.shared_bytes_per_block) continue;
      if (schedule.tile_rows >= 192 && schedule.tile_tokens <= 32) continue;
      ASSERT_EQ(objection_to(info, schedule, gpu), std::nullopt) << gpu.name << describe(schedule, info.layout);
      ++taken;
    }
  }
  EXPECT_GT(taken, 1000);
}

TEST(MmaKernel, IsTheRulesChoiceOnEveryGpuButHopper) {
  const MatrixInfo info = matrix(Layout::palette, 24576, 6144, 48);
  for (const int tokens : {1, 100, 129, 1024}) {
    EXPECT_EQ(best_schedule(info, tokens, h100()).kernel, Kernel::wgmma);
    for (const GpuProperties& gpu : {a100(), rtx5090()}) {
      const Schedule best = best_schedule(info, tokens, gpu);
      EXPECT_EQ(best.kernel, Kernel::mma);
      EXPECT_EQ(best.pipeline, Pipeline::direct);
    }
  }
}

TEST(MmaKernel, PaysForFewAbsentTokens) {
  const MatrixInfo info = matrix(Layout::palette, 24576, 6144, 48);
  for (int tokens = 65; tokens < 2000; tokens += 37) {
    const Schedule best = ranked_schedules({info, tokens, rtx5090()}, Pipeline::direct, sm80()).at(0);
    EXPECT_LT(round_up(tokens, best.tile_tokens), tokens * 1.25) << tokens;
  }
}

TEST(Divisor, Divides) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 100000; ++trial) {
    const int divisor = 1 + static_cast<int>(random() >> (2 + random() % 30));
    const int multiple = static_cast<int>(random() >> (1 + random() % 31)) / divisor * divisor;
    for (const int dividend : {multiple, std::max(multiple - 1, 0), INT32_MAX}) {
      ASSERT_EQ(cuda::Divisor(divisor).divide(dividend), dividend / divisor);
    }
  }
}

TEST(SplitK, CutsAsCublasDoesButLeavesEachPartATile) {
  for (int steps = 1; steps < 100; ++steps) {
    const MatrixInfo info = matrix(Layout::palette, 64, std::int64_t{steps} * 64, 16);
    const int tiles = layout::geometry_of(info).column_tiles();
    for (int split = 1; split <= std::min(tiles, cuda::kMaxSplit); ++split) {
      const cuda::Partition partition =
          configure_launch(info, 1, 0, {Pipeline::direct, Kernel::wgmma, 8, 64, split}).partition;
      EXPECT_GE(partition.part_start(split, tiles), steps);
      for (int part = 0; part < split; ++part) {
        EXPECT_LT(partition.part_start(part, tiles), std::min(partition.part_start(part + 1, tiles), steps));
        if (steps < 64) continue;
        EXPECT_EQ(partition.part_start(part, tiles), part * ceil_div(steps, split));
      }
    }
  }
}

TEST(ScheduleRule, KnowsThatClustersOfFiveCannotGiveEachOf120BlocksAnSm) {
  const auto estimate = [](int split) {
    return fitted_microseconds({matrix(Layout::palette, std::int64_t{24} * 128, 8192, 48), 8, h100()},
                               {Pipeline::direct, Kernel::wgmma, 8, 128, split, 4, 6});
  };
  EXPECT_LT(estimate(4), estimate(3));
  EXPECT_LT(estimate(4), estimate(5));
}

TEST(ScheduleRule, TranscodesHuffmanOnceForALongPromptUnlessTheScratchIsHuge) {
  const auto pipeline = [](Layout layout, int out_features, int tokens) {
    return best_schedule(matrix(layout, out_features, 4096, 944), tokens, h100()).pipeline;
  };
  EXPECT_EQ(pipeline(Layout::huffman, 28672, 8192), Pipeline::palette_transcode);
  EXPECT_EQ(pipeline(Layout::huffman, 28672, 1024), Pipeline::direct);
  EXPECT_EQ(pipeline(Layout::huffman, 256000, 8192), Pipeline::direct);
  EXPECT_EQ(pipeline(Layout::palette, 28672, 8192), Pipeline::direct);
}

TEST(ScheduleRule, KeepsScratchWithinItsLimitOnEveryGpu) {
  for (const GpuProperties& gpu : {h100(), a100(), rtx5090()}) {
    for (const Layout layout : {Layout::palette, Layout::huffman}) {
      for (const int out_features : {61440, 61441, 128256, 262144}) {
        const MatrixInfo info = matrix(layout, out_features, 4096, 944);
        for (const int tokens : {129, 8192}) {
          const Schedule schedule = best_schedule(info, tokens, gpu);
          EXPECT_LE(scratch_bytes(info, schedule.pipeline), kMostScratchBytes) << gpu.name << out_features;
        }
      }
    }
  }
  EXPECT_EQ(best_schedule(matrix(Layout::palette, 61440, 4096, 944), 8192, a100()).pipeline, Pipeline::full_decode);
}

TEST(StreamK, GivesEachTileToOneBlockAndNoBlockTwoMoreThanAnother) {
  std::mt19937 random(2);
  const auto up_to = [&](int most) { return static_cast<int>(1 + random() % most); };
  for (int trial = 0; trial < 500; ++trial) {
    const int out_features = up_to(40000);
    const MatrixInfo info = matrix(Layout::palette, out_features, up_to(9000), 16);
    const Schedule schedule{Pipeline::direct, Kernel::wgmma, 128, 128, kStreamK, 2, 2, trial % 2 == 0, 1 + up_to(300)};
    const cuda::Partition partition = configure_launch(info, up_to(600), 0, schedule).partition;
    ASSERT_LE(partition.clusters() * partition.multicast_blocks, schedule.blocks);
    ASSERT_EQ(partition.whole_units % partition.cohorts, 0);
    ASSERT_GE(partition.range_tiles, 1);
    ASSERT_LE(partition.range_start(1), partition.range_tiles + 1);
    ASSERT_EQ(partition.range_start(partition.cohorts) * partition.cohort_clusters,
              (partition.items() - partition.whole_units * partition.cohort_clusters) *
                  layout::geometry_of(info).column_tiles());
  }
}

TEST(ScheduleRule, OffersEveryPipelineOfHuffman) {
  const auto schedules = promising_schedules(matrix(Layout::huffman, 4096, 4096, 944), 8, h100());
  for (const Pipeline pipeline :
       {Pipeline::direct, Pipeline::full_decode, Pipeline::exponent_decode, Pipeline::palette_transcode}) {
    EXPECT_THAT(schedules, ::testing::Contains(::testing::Field(&Schedule::pipeline, pipeline)));
    EXPECT_EQ(parse_pipeline(pipeline_name(pipeline, Layout::huffman)), pipeline);
  }
  EXPECT_THROW(parse_pipeline("direct-"), Error);
}

TEST(Schedules, AreRefusedWithTheirCause) {
  const auto objection = [](const Schedule& schedule, const GpuProperties& gpu = h100()) {
    return std::string(objection_to(matrix(Layout::palette, 512, 512, 16), schedule, gpu).value_or("none"));
  };
  const Schedule good{Pipeline::direct, Kernel::wgmma, 128, 128, 1, 3, 4};
  const auto with = [&](auto field, auto value) {
    Schedule schedule = good;
    schedule.*field = value;
    return schedule;
  };
  EXPECT_EQ(objection(good), "none");
  EXPECT_THAT(objection(good, a100()), HasSubstr("only on Hopper"));
  EXPECT_THAT(objection(with(&Schedule::tile_tokens, 24)), HasSubstr("power of two"));
  EXPECT_THAT(objection(with(&Schedule::tile_rows, 96)), HasSubstr("tile_rows"));
  EXPECT_THAT(objection(with(&Schedule::tile_rows, 256)), HasSubstr("registers"));
  EXPECT_THAT(objection(with(&Schedule::split, 5)), HasSubstr("split"));
  EXPECT_THAT(objection(with(&Schedule::stages, 8)), HasSubstr("shared memory"));
  EXPECT_THAT(objection(with(&Schedule::activation_stages, 1)), HasSubstr("activation_stages"));
  EXPECT_THAT(objection(with(&Schedule::blocks, -1)), HasSubstr("persistent"));
}

}  // namespace
}  // namespace welter
