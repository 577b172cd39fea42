// The names of schedules and their parts, what each pipeline needs, and the choice of a schedule on a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "welter/product.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// Returns "full-decode", "direct-palette" and so on.
std::string pipeline_name(Pipeline pipeline, Layout layout);
Pipeline parse_pipeline(std::string_view name);

std::string_view kernel_name(Kernel kernel);
Kernel parse_kernel(std::string_view name);

/// Returns one short line, for logs and tables.
std::string describe(const Schedule& schedule, Layout layout);

bool pipeline_applies(Layout resident, Pipeline pipeline);

/// The layout whose code plane a pipeline's fused kernel reads. `full_decode` has no such kernel.
Layout multiplied_layout(Layout resident, Pipeline pipeline);

/// The size of the *scratch*, which a pipeline's first step fills. `direct` has no such step, and needs none. Throws if
/// the pipeline does not apply to the matrix's layout.
std::size_t scratch_bytes(const MatrixInfo& matrix, Pipeline pipeline);

/// The built-in rule takes at most this much scratch. Tuning allows as much for slots and other scratch together. A
/// kernel's own workspace adds up to 32 MiB.
inline constexpr std::size_t kMostScratchBytes = std::size_t{480} << 20;

/// The scratch, and each part of a workspace, starts on a boundary of this many bytes.
inline constexpr std::size_t kWorkspaceAlignment = 256;

// These apply the functions of rule.hpp to a device. Their schedules have `pdl` off. The CPU has only one schedule.
Schedule default_schedule(const MatrixInfo& matrix, std::int64_t tokens, Device device);
std::optional<Schedule> schedule_in_parts(const MatrixInfo& matrix, std::int64_t tokens, int parts, Device device);
std::vector<Schedule> candidate_schedules(const MatrixInfo& matrix, std::int64_t tokens, Device device);
/// `device` must be a GPU.
std::vector<Schedule> candidate_schedules(const MatrixInfo& matrix, std::int64_t tokens, Kernel kernel, Device device);

}  // namespace welter
#pragma GCC visibility pop
