// Repeats the launches that emulation.py recorded, each array in an allocation of exactly the size that Python gave it.
// The sanitizers need a program of their own, and this way they also check the wrappers' idea of every size.
// Its arguments, if any, are the file and line of a barrier to leave out.
#include <dlfcn.h>

#include "scheduler.cpp"

static bool read(void* to, size_t bytes) { return fread(to, 1, bytes, stdin) == bytes; }

int main(int count, char** words) {
    if (count == 3) shim_skipped_file = words[1], shim_skipped_line = atoi(words[2]);
    struct {
        char library[1024], kernel[128];
        int64_t blocks, threads, shared_bytes, fields, arrays;
    } call;
    int calls = 0;
    for (; read(&call, sizeof call); ++calls) {
        void* library = dlopen(call.library, RTLD_NOW);
        if (!library) return puts(dlerror()), 1;
        char *fields[256], *arrays[256];
        if (!read(fields, 8 * call.fields)) return 2;
        for (int i = 0; i < call.arrays; ++i) {
            int64_t bytes, pointers, place[2];  // which field points into the array, and how far
            if (!read(&bytes, 8) || !read(arrays[i] = static_cast<char*>(malloc(bytes)), bytes)) return 2;
            for (read(&pointers, 8); pointers-- && read(place, sizeof place);) fields[place[0]] = arrays[i] + place[1];
        }
        const auto* kernel = static_cast<const shim::Kernel*>(dlsym(library, call.kernel));
        if (shim_launch(kernel, call.blocks, call.threads, call.shared_bytes, fields)) return 3;
        for (int i = 0; i < call.arrays; ++i) free(arrays[i]);
    }
    printf("%d calls\n", calls);
}
