#include "base/text.hpp"

#include <gtest/gtest.h>

namespace welter {
namespace {

TEST(Names, PrintAsInertText) {
  EXPECT_EQ(printable("权重/é <b>.😀"), "权重/é <b>.😀");
  EXPECT_EQ(printable("a\x1b[2J\n\x7f"), R"(a\x1b[2J\x0a\x7f)");
  EXPECT_EQ(printable("\xc2\x9b|\xe2\x80\xae|\xc0\xaf|\xed\xa0\x80|\xe2\x82"),
            R"(\xc2\x9b|\xe2\x80\xae|\xc0\xaf|\xed\xa0\x80|\xe2\x82)");  // NOLINT(misc-misleading-bidirectional)
}

}  // namespace
}  // namespace welter
