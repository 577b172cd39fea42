// `inspect`: what each tensor takes on disk, and would take in memory.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/json.hpp"
#include "base/text.hpp"
#include "storage/format/dtype.hpp"
#include "storage/read/packed_file.hpp"
#include "storage/read/recognise.hpp"
#include "storage/read/report.hpp"
#include "storage/read/stored_bundle.hpp"
#include "storage/read/tensor_file.hpp"
#include "storage/write/pack.hpp"
#include "welter/matrix.hpp"

namespace welter {
namespace {

using storage::HeaderTensor;
using storage::TensorFile;
using Json = nlohmann::ordered_json;

/// A larger tensor is looked at a slab of rows at a time, and its figures summed.
constexpr std::uint64_t kSlabBytes = std::uint64_t{1} << 27;
constexpr std::uint64_t kSlabRowMultiple = 256;

/// Every layout but `dense`, the default first.
constexpr std::array kPackedLayouts = {Layout::palette, Layout::huffman};

class ExponentHistogram {
 public:
  explicit ExponentHistogram(const storage::Dtype& dtype) : dtype_(dtype), counts_(1U << dtype.exponent_bits) {}

  void add(Bytes values) {
    // The exponent lies in a float's last two bytes, or its only one.
    const std::size_t step = dtype_.float_bytes;
    for (std::size_t last = step - 1; last < values.size(); last += step) {
      const unsigned top =
          step == 1 ? static_cast<unsigned>(values[last]) << 8 : integer_at<std::uint16_t>(&values[last - 1]);
      ++counts_[(top & 0x7fff) >> (15 - dtype_.exponent_bits)];
    }
  }

  [[nodiscard]] Json to_json() const {
    const auto is_used = [](std::uint64_t count) { return count != 0; };
    const auto first = std::ranges::find_if(counts_, is_used);
    const auto end = std::find_if(counts_.rbegin(), counts_.rend(), is_used).base();
    return {{"first", first - counts_.begin()}, {"counts", std::vector(first, end)}};
  }

 private:
  const storage::Dtype& dtype_;
  std::vector<std::uint64_t> counts_;
};

/// What the resident layouts make of one matrix. Leading dimensions, as of stacked experts, count as rows.
class LayoutSurvey {
 public:
  static bool applies_to(const TensorType& type) {
    return type.dtype == "BF16" && type.shape.size() >= 2 && type.shape.back() <= kMaxFeatures;
  }

  void add(const DenseView& rows, int threads) {
    for (std::size_t index = 0; index < kPackedLayouts.size(); ++index) {
      const MatrixInfo slab = measure(rows, kPackedLayouts[index], {.device = Device::cpu(), .threads = threads});
      MatrixInfo& sum = sums_[index];
      sum.layout = slab.layout;
      sum.in_features = slab.in_features;
      sum.out_features += slab.out_features;
      sum.packed_bytes += slab.packed_bytes;
      sum.table_bytes += slab.table_bytes;
      sum.patches += slab.patches;
      sum.verbatim_tiles += slab.verbatim_tiles;
    }
  }

  [[nodiscard]] Json to_json() const {
    const MatrixInfo& preferred = sums_[0];
    const bool is_packed = worth_packing(preferred);
    Json json;
    json["layout"] = layout_name(is_packed ? preferred.layout : Layout::dense);
    json["reason"] = fmt::format("{} takes {:.2f} bits a weight ({} patches, {} verbatim tiles){}",
                                 layout_name(preferred.layout), preferred.bits_per_weight(), preferred.patches,
                                 preferred.verbatim_tiles, is_packed ? "" : ", which saves under 3%");
    for (const MatrixInfo& sum : sums_) {
      json["layouts"][std::string(layout_name(sum.layout))] = {
          {"bytes", sum.packed_bytes}, {"bits", sum.bits_per_weight()},        {"table_bytes", sum.table_bytes},
          {"patches", sum.patches},    {"verbatim_tiles", sum.verbatim_tiles}, {"worth_packing", worth_packing(sum)}};
    }
    return json;
  }

 private:
  std::array<MatrixInfo, kPackedLayouts.size()> sums_ = {};
};

/// Adds what can be told only from a tensor's values.
void survey_values(const TensorFile& file, const HeaderTensor& tensor, Work& work, std::vector<std::byte>& buffer,
                   Json& json) {
  const storage::Dtype& dtype = storage::dtype_named(tensor.type.dtype);
  const std::uint64_t bytes = tensor.end - tensor.begin;
  if (dtype.float_bytes == 0 || bytes == 0) return work.advance(bytes);
  const bool is_matrix = LayoutSurvey::applies_to(tensor.type);
  const std::uint64_t row_bytes = is_matrix ? tensor.type.shape.back() * sizeof(Bf16) : dtype.float_bytes;
  std::uint64_t slab_rows = kSlabBytes / row_bytes;
  if (slab_rows > kSlabRowMultiple) {
    slab_rows = std::min<std::uint64_t>(slab_rows - slab_rows % kSlabRowMultiple, kMaxFeatures);
  }

  ExponentHistogram exponents(dtype);
  LayoutSurvey layouts;
  for (std::uint64_t first = 0; first < bytes; first += slab_rows * row_bytes) {
    const MutableBytes slab = scratch_of(buffer, std::min(slab_rows * row_bytes, bytes - first));
    decode_pieces(file.pieces(tensor, first, first + slab.size()), slab, work);
    exponents.add(slab);
    if (!is_matrix) continue;
    layouts.add({reinterpret_cast<const Bf16*>(slab.data()), static_cast<std::int64_t>(slab.size() / row_bytes),
                 static_cast<std::int64_t>(tensor.type.shape.back())},
                work.threads());
  }
  json["exponents"] = exponents.to_json();
  if (is_matrix) json["resident"] = layouts.to_json();
}

const char* storage_of(const storage::Segment& segment) {
  static constexpr std::array kNames = {"plain", "blob", "duplicate", "shared"};
  const bool is_delta = segment.kind == storage::Segment::Kind::blob && segment.base_tensor;
  return is_delta ? "delta" : kNames.at(static_cast<std::size_t>(segment.kind));
}

void add_tensors(const TensorFile& file, const storage::Index& index, bool surveys_values, Work& work, Json& tensors) {
  std::vector<std::byte> buffer;
  for (const HeaderTensor& tensor : file.header.tensors) {
    const TensorEntry entry = describe_tensor(file.path, tensor, &index);
    const std::uint64_t bytes = tensor.end - tensor.begin;
    Json json;
    json["name"] = entry.name;
    json["file"] = entry.file;
    json["dtype"] = entry.type.dtype;
    json["shape"] = entry.type.shape;
    json["storage"] = entry.is_blob ? storage_of(index.segment_at(tensor.begin)) : "plain";
    json["original_bytes"] = bytes;
    json["stored_bytes"] = entry.stored_bytes;
    const double bits = storage::dtype_named(entry.type.dtype).bits;
    json["stored_bits"] =
        bytes == 0 ? bits : bits * static_cast<double>(entry.stored_bytes) / static_cast<double>(bytes);
    if (surveys_values) naming_damage(file.file.name(), [&] { survey_values(file, tensor, work, buffer, json); });
    tensors.push_back(std::move(json));
  }
}

Report inspect_bundle(const std::filesystem::path& path, const CallOptions& call, const InspectOptions& options,
                      Json& tensors) {
  const storage::StoredBundle stored(path, options.bases);
  Work work(call, total_original_bytes(stored.entries()));
  for (const storage::Entry& entry : stored.entries()) {
    if (entry.storage != storage::Storage::tensors) {
      const auto failure = failure_of([&] {
        if (entry.stored_bytes > 0) static_cast<void>(stored.open(entry));
      });
      if (failure && !options.checks) work.warn(*failure);
      // That still lets changed line endings pass.
      if (failure && options.checks && !stored.passes_over(entry, work)) stored.check_stored_bytes(entry, work);
      work.advance(entry.original_bytes);
      continue;
    }
    TensorFile file = stored.open_packed(entry);
    if (options.values || !options.bases.empty()) stored.finder().open_for(file);
    if (options.checks && !options.values) stored.check_stored_bytes(entry, work);
    add_tensors(file, file.index.value(), options.values, work, tensors);
  }
  stored.finder().require_all_used();
  return stored.report(work);
}

Report inspect_model(const std::filesystem::path& path, const CallOptions& call, const InspectOptions& options,
                     Json& tensors) {
  // There are two passes, of packing and of looking at values, and each counts for half.
  std::uint64_t total_bytes = 0;
  const auto half = [&](bool is_second) {
    CallOptions pass = call;
    pass.progress = [&, is_second](std::uint64_t done, std::uint64_t total) {
      total_bytes = total;
      return !call.progress || call.progress((done + (is_second ? total : 0)) / 2, total);
    };
    return pass;
  };
  std::vector<std::pair<std::string, storage::Index>> indexes;
  Report report = storage::rehearse_pack(
      path, half(false), options.bases,
      [&](const std::string& name, storage::Index index) { indexes.emplace_back(name, std::move(index)); });
  Work work(half(true), total_bytes);
  storage::BaseFinder finder({});  // For the bundles that the folder may hold.
  for (const auto& [name, index] : indexes) {
    TensorFile file = TensorFile::open(is_folder(path) ? path / name : path, name);
    if (options.values) finder.open_for(file);
    add_tensors(file, index, options.values, work, tensors);
  }
  report.seconds += work.seconds();
  return report;
}

}  // namespace

std::string inspect(const std::filesystem::path& path, const CallOptions& call, const InspectOptions& options) {
  const bool is_packed = is_bundle(path);
  Json tensors = Json::array();
  Json json = storage::json_of(is_packed ? inspect_bundle(path, call, options, tensors)
                                         : inspect_model(path, call, options, tensors));
  json["is_bundle"] = is_packed;
  for (const storage::BasePlace& place :
       is_packed ? storage::StoredBundle(path, {}).base_places() : std::vector<storage::BasePlace>()) {
    if (!json.contains("base_places") || json["base_places"].back() != place.name())
      json["base_places"].push_back(place.name());
  }
  json["tensors"] = std::move(tensors);
  return json_text(json);
}

}  // namespace welter
