// What newer compilers would ask of a newer libstdc++ or glibc than servers have. The library
// defines it for itself, and exports none of it.
#include <exception>
#include <new>
#include <string>

#if defined(__GLIBCXX__)
template class std::basic_string<char>;

namespace std {
void __throw_bad_array_new_length() { throw bad_alloc(); }
}  // namespace std

extern "C" {
[[gnu::weak]] void __cxa_call_terminate(void*) noexcept { std::terminate(); }
// Tells `std::shared_ptr` that there may be threads.
[[gnu::weak]] char opweld_single_threaded asm("__libc_single_threaded") = 0;
}
#endif
