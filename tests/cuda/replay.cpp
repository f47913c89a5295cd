// Repeats the calls that emulation.py recorded, each array in an allocation of exactly the size that Python gave it.
// The sanitizers need a program of their own, and this way they also check the wrapper's idea of every size.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "cuda/wkv.cu"

static bool read(void* to, size_t bytes) { return std::fread(to, 1, bytes, stdin) == bytes; }

int main() {
    int64_t header[2], calls = 0;  // whether the call goes backward, and how many arrays follow it
    for (WkvCall call; read(header, sizeof header) && read(&call, sizeof call); ++calls) {
        std::vector<void*> arrays(header[1]);
        for (void*& array : arrays) {
            int64_t place[2];  // of the pointer in the call, and the array's size in bytes
            if (!read(place, sizeof place) || !read(array = std::malloc(place[1]), place[1])) return 2;
            std::memcpy(reinterpret_cast<char*>(&call) + place[0], &array, sizeof array);
        }
        if ((header[0] ? wkv_backward : wkv_forward)(&call) != kOk) return 3;
        for (void* array : arrays) std::free(array);
    }
    std::printf("%lld calls\n", (long long)calls);
}
