// For a library that is loaded into TensorFlow, or linked with it. A missing function is then the
// loader's or the linker's error.
#include "tensorflow/imports.h"

#define OPWELD_DECLARE(name) extern "C" void name();
#define OPWELD_ADDRESS(name) name,
OPWELD_FOR_EACH_IMPORT(OPWELD_DECLARE)

namespace opweld {

[[gnu::used]] static void (*const kRequired[])() = {OPWELD_FOR_EACH_IMPORT(OPWELD_ADDRESS)};
const bool kRegistersAtLoad = true;

}  // namespace opweld
