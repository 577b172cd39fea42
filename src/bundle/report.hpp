// Reports as JSON.
#pragma once

#include <nlohmann/json.hpp>

#include "welter/bundle.hpp"

namespace welter::bundle {

nlohmann::ordered_json json_of(const Report& report);

/// ASCII text, so that no name in it can steer a terminal. Bytes of a path that are not UTF-8 become U+FFFD.
std::string text_of(const nlohmann::ordered_json& json);

}  // namespace welter::bundle
