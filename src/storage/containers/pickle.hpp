// Where the arrays lie in Python's pickles. Opcodes are only stepped over: no object is built and no code runs.
#pragma once

#include "storage/containers/cursor.hpp"

namespace welter::storage {

/// Whether a pickle of protocol 2 to 5 comes next.
bool sees_pickle(Cursor& in);

/// Reads pickles for as long as one follows another, and calls `found` in order with:
/// - each `bytes` or `bytearray` object, which is how NumPy pickles an array;
/// - each array that joblib wrote between the opcodes;
/// - each storage that `torch.save` wrote after its pickles, as it did before PyTorch 1.6.
/// Throws `Damaged` where it cannot go on.
void read_pickles(Cursor& in, const std::function<void(Range)>& found);

}  // namespace welter::storage
