#include "common/onednn.h"

namespace tensorflow {
[[gnu::weak, gnu::visibility("default")]] bool IsMKLEnabled();
}  // namespace tensorflow

namespace opweld {

bool onednn_is_active() {
#if defined(__x86_64__)
  static const bool active = tensorflow::IsMKLEnabled && tensorflow::IsMKLEnabled();
  return active;
#else
  return false;
#endif
}

}  // namespace opweld
