// The steps that say which row each entry of a feature belongs to.
#pragma once

#include "core/columns/script.h"

namespace opweld::columns {

// Reads the arguments of the step called `name`. Gives an empty function if there is no such step.
Step read_layout_step(const std::string& name, Script& script);

}  // namespace opweld::columns
