// Where the members of a zip or tar archive lie.
#pragma once

#include "storage/containers/cursor.hpp"

namespace welter::storage {

/// Calls `found` with the data of each member that is stored without compression, in order and without overlap. The
/// archive is the cursor's whole range. If it is broken, the members after the break are left out.
void for_each_stored_member(Cursor& in, const std::function<void(Range)>& found);

}  // namespace welter::storage
