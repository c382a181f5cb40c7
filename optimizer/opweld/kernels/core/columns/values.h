// The steps that turn features into ids and flags, each over all entries at once. None can fail
// on a value, so they also run on the entries that a column then drops.
#pragma once

#include "core/columns/script.h"

namespace opweld::columns {

// Reads the arguments of the step called `name`. Gives an empty function if there is no such step.
Step read_value_step(const std::string& name, Script& script);

}  // namespace opweld::columns
