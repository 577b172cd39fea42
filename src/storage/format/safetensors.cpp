#include "storage/format/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

using Json = nlohmann::json;

std::string json_string(const std::string& text) { return Json(text).dump(); }

/// Reads the header as a stream of events, since a tree of the largest one would take gigabytes.
class HeaderParser final : public Json::json_sax_t {
 public:
  Header take() { return std::move(header_); }

  bool start_object(std::size_t /*size*/) override {
    if (place_ == Place::tensor) {
      if (header_.tensors.size() == kMaxTensors)
        throw NotSafetensors(fmt::format("it has over {} tensors", kMaxTensors));
      header_.tensors.push_back({.name = name_, .type = {}});
      offsets_.clear();
      has_shape_ = false;
    } else if (place_ == Place::metadata) {
      header_.metadata = "{";
    } else if (place_ != Place::start) {
      other_value();
    }
    return enter();
  }
  bool end_object() override {
    if (--depth_ != 1) return true;
    if (name_ == kMetadata) {
      header_.metadata += '}';
      return true;
    }
    if (!has_shape_ || offsets_.size() != 2) throw NotSafetensors(in_quotes(name_) + " lacks a shape or two offsets");
    header_.tensors.back().begin = offsets_[0];
    header_.tensors.back().end = offsets_[1];
    return true;
  }
  bool key(std::string& key) override {
    if (depth_ == 1) {
      name_ = key;
      place_ = key == kMetadata ? Place::metadata : Place::tensor;
    } else if (depth_ == 2 && name_ == kMetadata) {
      header_.metadata += (header_.metadata.size() > 1 ? "," : "") + json_string(key) + ':';
      place_ = Place::metadata_value;
    } else if (depth_ == 2) {
      place_ = key == "dtype"          ? Place::dtype
               : key == "shape"        ? Place::shape
               : key == "data_offsets" ? Place::offsets
                                       : Place::unknown_field;
    }
    return true;
  }
  bool start_array(std::size_t /*size*/) override {
    if (depth_ != 2 || (place_ != Place::shape && place_ != Place::offsets)) other_value();
    has_shape_ = has_shape_ || place_ == Place::shape;
    return enter();
  }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool number_unsigned(std::uint64_t number) override {
    if (depth_ != 3 || place_ == Place::unknown_field) return other_value();
    std::vector<std::uint64_t>& list = place_ == Place::shape ? header_.tensors.back().type.shape : offsets_;
    if (list.size() == kMaxRank)
      throw NotSafetensors(fmt::format("{} has a list of over {} numbers", in_quotes(name_), kMaxRank));
    list.push_back(number);
    return true;
  }
  bool string(std::string& text) override {
    if (place_ == Place::dtype) {
      header_.tensors.back().type.dtype = text;
    } else if (place_ == Place::metadata_value) {
      header_.metadata += json_string(text);
    } else {
      other_value();
    }
    return true;
  }
  bool null() override { return place_ == Place::metadata || other_value(); }
  bool boolean(bool /*value*/) override { return other_value(); }
  bool number_integer(std::int64_t /*value*/) override { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return other_value(); }
  bool binary(Json::binary_t& /*value*/) override { return other_value(); }
  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    throw NotSafetensors(fmt::format("its header stops being JSON at byte {}", position));
  }

 private:
  static constexpr std::string_view kMetadata = "__metadata__";
  /// What the last key announced.
  enum class Place { start, tensor, metadata, metadata_value, dtype, shape, offsets, unknown_field };

  bool enter() {
    if (++depth_ > kMaxJsonDepth) throw NotSafetensors(fmt::format("its header nests over {} deep", kMaxJsonDepth));
    return true;
  }
  bool other_value() const {  // NOLINT(modernize-use-nodiscard)
    if (place_ == Place::unknown_field) return true;
    throw NotSafetensors(place_ == Place::start ? "its header is not a JSON object"
                                                : in_quotes(name_) + " has a value of the wrong type");
  }

  Header header_;
  int depth_ = 0;
  Place place_ = Place::start;
  std::string name_;
  std::vector<std::uint64_t> offsets_;
  bool has_shape_ = false;
};

/// Of entries with one name, the last counts.
void drop_repeated_names(std::vector<HeaderTensor>& tensors) {
  std::ranges::reverse(tensors);
  std::ranges::stable_sort(tensors, {}, &HeaderTensor::name);
  const auto same_name = [](const HeaderTensor& left, const HeaderTensor& right) { return left.name == right.name; };
  tensors.erase(std::unique(tensors.begin(), tensors.end(), same_name), tensors.end());
}

void check_offsets(const std::vector<HeaderTensor>& tensors, std::uint64_t data_bytes) {
  std::uint64_t end = 0;
  for (const HeaderTensor& tensor : tensors) {
    if (tensor.begin != end) throw NotSafetensors("there is a gap or an overlap before " + in_quotes(tensor.name));
    try {
      end += tensor.type.bytes();
    } catch (const Error& error) {
      throw NotSafetensors(fmt::format("in {}, {}", in_quotes(tensor.name), error.what()));
    }
    if (tensor.end != end) throw NotSafetensors("the offsets of " + in_quotes(tensor.name) + " do not fit its shape");
  }
  if (end > data_bytes)
    throw NotSafetensors(fmt::format("it is cut off {} bytes before its data ends", end - data_bytes));
  if (end < data_bytes) throw NotSafetensors(fmt::format("{} bytes follow its last tensor", data_bytes - end));
}

}  // namespace

std::vector<std::byte> read_preamble(const Source& source) {
  if (source.size() < kLengthBytes) throw NotSafetensors("it is too short to have a header");
  std::vector<std::byte> preamble;
  const Bytes start = source.view(0, kLengthBytes, preamble);
  if (text_of(start) == "version ") throw NotSafetensors("it is a Git LFS pointer, not the weights");
  const auto length = integer_at<std::uint64_t>(start.data());
  if (length > kMaxHeaderBytes)
    throw NotSafetensors("it does not start with the length of a header, which is at most 100,000,000 bytes");
  if (length > source.size() - kLengthBytes) throw NotSafetensors("it is cut off inside its header");
  preamble.resize(kLengthBytes + length);
  source.read(0, preamble);
  return preamble;
}

Header parse_header(Bytes preamble, std::optional<std::uint64_t> data_bytes) {
  const bool is_stored = !data_bytes;
  if (preamble.size() < kLengthBytes) throw NotSafetensors("it is too short to have a header");
  const std::string_view text = text_of(preamble.subspan(kLengthBytes));
  // The JSON parser would ignore a NUL byte and a byte order mark, which the safetensors library rejects.
  if (text.find('\0') != std::string_view::npos) throw NotSafetensors("its header holds a NUL byte");
  if (text.starts_with("\xef\xbb\xbf")) throw NotSafetensors("its header starts with a byte order mark");
  HeaderParser parser;
  Json::sax_parse(text, &parser);
  Header header = parser.take();
  for (HeaderTensor& tensor : header.tensors) {
    if (is_stored && (tensor.type.dtype == kIndexDtype || tensor.type.dtype == kBlobDtype)) tensor.type.dtype = "U8";
  }
  drop_repeated_names(header.tensors);
  std::ranges::stable_sort(header.tensors, {},
                           [](const HeaderTensor& tensor) { return std::pair(tensor.begin, tensor.end); });
  check_offsets(header.tensors, data_bytes.value_or(header.tensors.empty() ? 0 : header.tensors.back().end));
  return header;
}

void append_entry(const HeaderTensor& tensor, std::string& json) {
  json += fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_string(tensor.name),
                      tensor.type.dtype, fmt::join(tensor.type.shape, ","), tensor.begin, tensor.end);
}

}  // namespace welter::storage
