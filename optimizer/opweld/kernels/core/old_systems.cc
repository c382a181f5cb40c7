// What newer compilers would ask of a newer libstdc++ or glibc than servers have. The library
// defines it for itself, and exports none of it.
#include <new>
#include <string>

#if defined(__GLIBCXX__)
template class std::basic_string<char>;

namespace std {
void __throw_bad_array_new_length() { throw bad_alloc(); }
}  // namespace std
#endif
