#include "bench/summary.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace welter::bench {
namespace {

Row product(std::int64_t tokens, double speedup, bool pdl = false) {
  Row row;
  row.tokens = tokens;
  row.matrix = MatrixInfo{.layout = Layout::palette};
  row.schedule.emplace().pdl = pdl;
  row.samples = {10};
  row.library_microseconds = 10 * speedup;
  return row;
}

TEST(Summary, FindsTheValleyOverallAndInEachBand) {
  const auto found = summarise(std::vector{product(64, 4), product(512, 2), product(16, 1), product(272, 0.5)}, true);
  ASSERT_EQ(found.size(), 3);
  EXPECT_EQ(std::tuple(found[0].counts, found[0].worst, found[0].worst_tokens), std::tuple(4, 0.5, 272));
  EXPECT_DOUBLE_EQ(found[0].geometric_mean, std::sqrt(2));
  EXPECT_EQ(std::tuple(found[1].first_tokens, found[1].last_tokens, found[1].worst), std::tuple(16, 64, 1.0));
  EXPECT_DOUBLE_EQ(found[1].geometric_mean, 2);
  EXPECT_DOUBLE_EQ(found[2].geometric_mean, 1);
}

TEST(Summary, KeepsPdlApartButCountsSchedulesThatHaveNone) {
  const auto found = summarise(std::vector{product(1, 1), product(1, 8, true), product(2, 0.5)}, true);
  ASSERT_EQ(found.size(), 2);
  EXPECT_DOUBLE_EQ(found[0].geometric_mean, std::sqrt(0.5));
  EXPECT_EQ(std::tuple(found[1].pdl, found[1].counts, found[1].worst), std::tuple(true, 2, 0.5));
  EXPECT_DOUBLE_EQ(found[1].geometric_mean, 2);
}

TEST(Summary, CountsAFailedProductAndAFailedControl) {
  std::vector rows{product(1, 1), product(2, 1), product(3, 1)};
  rows[0].failure = "wrong";
  rows[1].library_microseconds.reset();
  EXPECT_EQ(summarise(rows, true).at(0).failures, 2);
}

}  // namespace
}  // namespace welter::bench
