#include "model_cases.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <memory>

#include "base/text.hpp"
#include "welter/bundle.hpp"

namespace welter::bench {
namespace {

/// Smaller matrices are routers and the like, which take little of a model's memory and time.
constexpr std::int64_t kShortestSide = 16;
/// This limit keeps a vocabulary's tall matrix from filling a case alone.
constexpr std::int64_t kMostBandRows = 2048;

struct Matrix {
  std::size_t tensor = 0;
  Shape shape;
};

struct Model {
  TensorReader reader;
  std::vector<Matrix> matrices;

  [[nodiscard]] std::vector<Bf16> read(const Matrix& matrix, std::int64_t rows) const {
    std::vector<Bf16> weights(rows * matrix.shape.in_features);
    reader.read_rows(matrix.tensor, 0, rows, std::as_writable_bytes(std::span(weights)));
    return weights;
  }
};

std::shared_ptr<const Model> open_model(const std::filesystem::path& path) {
  auto model = std::make_shared<Model>(Model{TensorReader(path), {}});
  for (std::size_t tensor = 0; tensor < model->reader.tensors().size(); ++tensor) {
    const TensorType& type = model->reader.tensors()[tensor].type;
    if (type.dtype != "BF16" || type.shape.size() != 2) continue;
    const Shape shape{static_cast<std::int64_t>(type.shape[0]), static_cast<std::int64_t>(type.shape[1])};
    if (std::min(shape.out_features, shape.in_features) >= kShortestSide) model->matrices.push_back({tensor, shape});
  }
  if (model->matrices.empty()) {
    throw Error(
        fmt::format("{} has no BF16 matrix of at least {}x{}", printable(path.string()), kShortestSide, kShortestSide));
  }
  return model;
}

std::vector<Bf16> tile(const Model& model, Shape shape, std::size_t next_matrix) {
  std::vector<Bf16> weights(shape.weights());
  for (std::int64_t row = 0; row < shape.out_features;) {
    const Matrix& matrix = model.matrices[next_matrix++ % model.matrices.size()];
    const std::int64_t width = matrix.shape.in_features;
    const std::int64_t rows = std::min({matrix.shape.out_features, shape.out_features - row, kMostBandRows});
    const std::vector<Bf16> band = model.read(matrix, rows);
    for (std::int64_t band_row = 0; band_row < rows; ++band_row, ++row) {
      for (std::int64_t column = 0; column < shape.in_features; column += width) {
        std::copy_n(&band[band_row * width], std::min(width, shape.in_features - column),
                    &weights[row * shape.in_features + column]);
      }
    }
  }
  return weights;
}

std::vector<Case> own_shapes(const std::shared_ptr<const Model>& model) {
  std::map<std::pair<std::int64_t, std::int64_t>, std::vector<Matrix>> by_shape;
  for (const Matrix& matrix : model->matrices) {
    by_shape[{matrix.shape.out_features, matrix.shape.in_features}].push_back(matrix);
  }
  std::vector<Case> cases;
  for (const auto& entry : by_shape) {
    const Matrix timed = entry.second[entry.second.size() / 2];
    // Tuning and timing use the same matrix only if the model has no other of this shape.
    const Matrix tuned = entry.second.front();
    cases.push_back({model->reader.tensors()[timed.tensor].name, true, timed.shape, [=](Purpose purpose) {
                       return model->read(purpose == Purpose::timing ? timed : tuned, timed.shape.out_features);
                     }});
  }
  return cases;
}

}  // namespace

std::vector<Case> model_cases(const std::filesystem::path& model, std::span<const Shape> shapes) {
  const std::shared_ptr<const Model> opened = open_model(model);
  if (shapes.empty()) return own_shapes(opened);
  const std::string name = fmt::format("tiled from {}", std::filesystem::canonical(model).filename().string());
  std::vector<Case> cases;
  for (const Shape shape : shapes) {
    cases.push_back({name, true, shape, [opened, shape](Purpose purpose) {
                       return tile(*opened, shape, purpose == Purpose::timing ? 0 : opened->matrices.size() / 2);
                     }});
  }
  return cases;
}

}  // namespace welter::bench
