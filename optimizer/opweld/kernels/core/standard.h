// The build includes this ahead of every plain source, and precompiles it when it has many to do.
// Reading these headers is otherwise about a third of its time.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>
