// Writing and describing plans. welter/plan.hpp declares the functions that read them.
#pragma once

#include <filesystem>
#include <string>

#include "welter/plan.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// Creates the folder if it is missing. The file is replaced whole or not at all.
void write_plan(const Plan& plan, const std::filesystem::path& path);

/// Welter's part of the user's cache folder. Throws if the environment names none.
std::filesystem::path cache_folder();

/// Where a GPU's plan lies in the user's cache folder.
std::filesystem::path cached_plan_path(const GpuProperties& gpu);

/// Returns a text such as "huffman 14336x4096".
std::string describe(const PlanKey& key);

/// Describes the schedule, and how it decodes ahead.
std::string describe(const Choice& choice, Layout layout);

}  // namespace welter
#pragma GCC visibility pop
