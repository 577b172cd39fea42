// Reports as JSON.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "welter/bundle.hpp"

namespace welter {

namespace storage {
/// One object with the members' names as keys.
nlohmann::ordered_json json_of(const Report& report);
}  // namespace storage

#pragma GCC visibility push(default)
/// The same as text.
std::string to_json(const Report& report);
#pragma GCC visibility pop

}  // namespace welter
