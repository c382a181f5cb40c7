// For a library in LD_PRELOAD, which every process of a container gets.
//
// A preloaded library is initialized before the program is. A server that has TensorFlow linked in
// statically has then not set up protobuf yet, so the ops are registered just ahead of its `main`.
#include <dlfcn.h>

#include <cstdio>

#include "tensorflow/imports.h"

#define OPWELD_DECLARE(name) extern "C" [[gnu::weak]] void name();
#define OPWELD_ENTRY(name) {#name, name},
OPWELD_FOR_EACH_IMPORT(OPWELD_DECLARE)

namespace opweld {

const bool kRegistersAtLoad = false;

namespace {

using Main = int (*)(int, char**, char**);
Main program_main;

const struct {
  const char* name;
  void (*address)();
} kImports[] = {OPWELD_FOR_EACH_IMPORT(OPWELD_ENTRY)};

bool has_tensorflow() {
  int found = 0;
  const char* missing = nullptr;
  for (const auto& import : kImports) {
    if (import.address) ++found;
    if (!import.address) missing = import.name;
  }
  if (found && missing) {
    std::fprintf(stderr,
                 "opweld: no ops were registered, since this program does not export %s. "
                 "Link opweld_ops.o into it instead.\n",
                 missing);
  }
  return !missing;
}

int register_then_run(int count, char** arguments, char** environment) {
  if (has_tensorflow()) register_declared_ops();
  return program_main(count, arguments, environment);
}

}  // namespace
}  // namespace opweld

// glibc's entry point, which every program calls with its `main`.
extern "C" [[gnu::visibility("default")]] int __libc_start_main(opweld::Main main, int count,
                                                                char** arguments, void* init,
                                                                void* fini, void* loader_fini,
                                                                void* stack_end) {
  const auto start =
      reinterpret_cast<decltype(&__libc_start_main)>(dlsym(RTLD_NEXT, "__libc_start_main"));
  opweld::program_main = main;
  return start(opweld::register_then_run, count, arguments, init, fini, loader_fini, stack_end);
}
