// Safetensors headers, configs and names.
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "storage/format/config.hpp"
#include "support/checkpoints.hpp"

namespace welter::storage {
namespace {

Header parse(const std::string& json, std::uint64_t data_bytes = 4) {
  return parse_header(bytes_of(testing::with_length(json)), data_bytes);
}

std::string tensor_with(const std::string& fields) { return R"({"w":{)" + fields + "}}"; }
constexpr const char* kFields = R"("dtype":"F32","shape":[1],"data_offsets":[0,4])";

TEST(Header, TakesWhatTheLibraryTakes) {
  const std::string fields = kFields;
  for (const std::string& json : {
           " \n" + tensor_with(fields) + "\t\r\n ",
           tensor_with(R"("data_offsets":[0,4],"x":{"shape":[[-1.5,null]],"dtype":true},"shape":[],"dtype":"F32")"),
           R"({"__metadata__":null,"w":{)" + fields + "}}",
           R"({"w":{"dtype":"U8","shape":[9],"data_offsets":[0,9]},"w":{)" + fields + "}}",
       }) {
    const Header header = parse(json);
    ASSERT_EQ(header.tensors.size(), 1) << json;
    EXPECT_EQ(header.tensors[0].type.dtype, "F32");
    EXPECT_EQ(header.metadata, "");
  }
  EXPECT_EQ(parse(R"({"__metadata__": {"b": "\u00e9\"", "shape": ""}})", 0).metadata, R"({"b":"é\"","shape":""})");
}

TEST(Header, NamesEachWayOfBeingWrong) {
  const std::string fields = kFields;
  EXPECT_FAILS(parse("[]"), "not a JSON object");
  EXPECT_FAILS(parse("{"), "stops being JSON");
  EXPECT_FAILS(parse("{\"\xff\":1}"), "stops being JSON");
  EXPECT_FAILS(parse(tensor_with(fields) + '\0'), "NUL");
  EXPECT_FAILS(parse("\xef\xbb\xbf" + tensor_with(fields)), "byte order mark");
  EXPECT_FAILS(parse(R"({"w":[]})"), "wrong type");
  EXPECT_FAILS(parse(R"({"__metadata__":{"a":1}})"), "wrong type");
  EXPECT_FAILS(parse(tensor_with(R"("shape":[-1])")), "wrong type");
  EXPECT_FAILS(parse(tensor_with(R"("dtype":"F32","data_offsets":[0,4])")), "lacks a shape");
  EXPECT_FAILS(parse(tensor_with(R"("dtype":"F32","shape":[1],"data_offsets":[4,8])"), 8), "gap or an overlap");
  EXPECT_FAILS(parse(tensor_with(R"("dtype":"F32","shape":[2],"data_offsets":[0,4])")), "do not fit its shape");
  EXPECT_FAILS(parse(tensor_with(R"("dtype":"F4","shape":[3],"data_offsets":[0,2])"), 2), "whole bytes");
  EXPECT_FAILS(parse(tensor_with(R"("dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0])"), 0), "1 TiB");
  EXPECT_FAILS(parse(tensor_with(fields), 3), "cut off 1 bytes");
  EXPECT_FAILS(parse(tensor_with(fields), 5), "1 bytes follow");
}

TEST(Header, StopsAtItsLimits) {
  EXPECT_FAILS(parse(tensor_with(R"("x":)" + std::string(1'000'000, '['))), "nests over 128");
  std::string sides = "1";
  for (int side = 0; side < 64; ++side) sides += ",1";
  EXPECT_FAILS(parse(tensor_with(R"("shape":[)" + sides + "]")), "over 64");
  std::string many = "{";
  for (int tensor = 0; tensor <= 1'000'000; ++tensor) many += R"("":{"shape":[],"data_offsets":[0,0]},)";
  EXPECT_FAILS(parse(many), "over 1000000 tensors");
  EXPECT_FAILS(read_preamble(MemorySource(bytes_of(std::string_view("\1\xe1\xf5\5\0\0\0\0", 8)), "")),
               "at most 100,000,000 bytes");
}

std::string marked(const std::string& original) {
  const EditedConfig edited = mark_config(original).value();
  EXPECT_EQ(remove_insertions(edited.text, edited.insertions), original);
  return edited.text;
}

TEST(Config, GainsAMemberAndKeepsEveryByte) {
  const std::string ours = R"("quantization_config": {"quant_method": "welter", "format_version": 3})";
  EXPECT_EQ(marked("{}"), "{\n  " + ours + "}");
  EXPECT_EQ(marked("\xef\xbb\xbf{\r\n\t\"a\": [0.0, Infinity]\r\n}\r\n"),
            "\xef\xbb\xbf{\r\n\t\"a\": [0.0, Infinity],\n  " + ours + "\r\n}\r\n");
  const std::string decoys = R"({"a": "quantization_config", "b": "\\\"}", "c": {"quantization_config": 1})";
  EXPECT_EQ(marked(decoys + "}"), decoys + ",\n  " + ours + "}");
}

TEST(Config, NestsAnExistingQuantizationConfig) {
  EXPECT_EQ(
      marked(R"({"quantization_config": {"a": [1, "}"]} , "b": 2})"),
      R"({"quantization_config": {"quant_method": "welter", "format_version": 3, "original": {"a": [1, "}"]}} , "b": 2})");
  EXPECT_EQ(marked(R"({"quantization_config":null})"),
            R"({"quantization_config": {"quant_method": "welter", "format_version": 3, "original":null}})");
}

TEST(Config, IsLeftAloneUnlessAnObject) {
  for (const char* text : {"", "[]", "{", "{\"a\\", "{} {}", "{]", "\xff\xfe{"})
    EXPECT_FALSE(mark_config(text)) << text;
}

}  // namespace
}  // namespace welter::storage
