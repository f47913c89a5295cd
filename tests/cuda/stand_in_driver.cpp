// A stand-in for libcuda, which NVIDIA's real bindings load. It has the calls that infctx makes, and refuses what the
// driver's manual says that a driver refuses. It reads each kernel's name and limits from the real compiler's image,
// and runs the emulated build of the same source in its place.
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host_shim.h"

extern "C" int shim_launch(const shim::Kernel*, int64_t blocks, int64_t threads, int64_t shared_bytes, const void*);

// The tests set the first and read the others. Card n's streams are 0, and those from 1000 (n + 1) to the next thousand.
extern "C" {
int64_t driver_version = 13000, last_card = -1, last_stream = -1, last_shared_bytes = -1, ptx_loads = 0;
}

namespace {

enum Result {
    kOk = 0,
    kInvalidValue = 1,
    kNotInitialized = 3,
    kInvalidDevice = 101,
    kInvalidImage = 200,
    kInvalidContext = 201,
    kNoBinaryForGpu = 209,
    kInvalidHandle = 400,
    kNotFound = 500,
    kNotSupported = 801,
};

// A card's primary context.
struct Card {
    int architecture, most_shared_bytes;
    bool retained;
} cards[] = {{90, 227 << 10}, {75, 64 << 10}, {990, 99 << 10}};

struct Image {
    const char* bytes;
    size_t size;
    void* emulated;
} images[64];

struct Module {
    Card* card;
    Image image;
};

struct Function {
    Card* card;
    const shim::Kernel* emulated;
    int argument_bytes, most_threads, static_bytes, most_dynamic_bytes;
};

int image_count;
bool initialized;
thread_local Card* contexts[8];  // A stack, above an empty slot.
thread_local int depth;

bool is_cubin(const void* image) { return !memcmp(image, ELFMAG, SELFMAG); }

const Elf64_Shdr* find_section(const char* cubin, const char* prefix, const char* name) {
    const auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
    const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
    for (int i = 0; i < header->e_shnum; ++i) {
        const char* its_name = cubin + sections[header->e_shstrndx].sh_offset + sections[i].sh_name;
        if (!strncmp(its_name, prefix, strlen(prefix)) && !strcmp(its_name + strlen(prefix), name)) return sections + i;
    }
    return nullptr;
}

// A kernel's attributes are each a format, a number and 16 bits, which in format 4 count the bytes that follow.
bool read_cubin(const char* cubin, const char* name, Function& function) {
    const Elf64_Shdr *info = find_section(cubin, ".nv.info.", name), *shared = find_section(cubin, ".nv.shared.", name);
    if (!info || !find_section(cubin, ".text.", name)) return false;
    for (const char *at = cubin + info->sh_offset, *end = at + info->sh_size; at < end;) {
        const int value = *reinterpret_cast<const uint16_t*>(at + 2);
        if (at[1] == 0x19) function.argument_bytes = value;
        if (at[1] == 0x05) function.most_threads = *reinterpret_cast<const int32_t*>(at + 4);
        at += 4 + (at[0] == 4 ? value : 0);
    }
    // From sm_90 on, the section includes the kilobyte that the system keeps.
    function.static_bytes = shared ? shared->sh_size - 1024 * (function.card->architecture >= 90) : 0;
    return true;
}

bool read_ptx(const char* ptx, const char* name, Function& function) {
    char start[256];
    snprintf(start, sizeof start, ".visible .entry %s(", name);
    const char* entry = strstr(ptx, start);
    return entry && sscanf(entry, "%*[^[][%d] ) .maxntid %d", &function.argument_bytes, &function.most_threads) == 2;
}

bool runs_on(const char* image, const Card& card) {
    if (!is_cubin(image)) return atoi(strstr(image, ".target sm_") + strlen(".target sm_")) <= card.architecture;
    const auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
    const int architecture = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
    return header->e_machine == EM_CUDA && architecture / 10 == card.architecture / 10 && architecture <= card.architecture;
}

}  // namespace

extern "C" {

// For the tests: which emulated library goes with an image. The caller keeps `bytes` alive.
void pair_image(const char* bytes, size_t size, const char* library) {
    images[image_count++] = {bytes, size, dlopen(library, RTLD_NOW)};
}

int cuInit(unsigned flags) { return flags ? kInvalidValue : (initialized = true, kOk); }
int cuDriverGetVersion(int* version) { return *version = driver_version, kOk; }

int cuGetErrorString(int error, const char** text) {
    *text = error == kInvalidValue     ? "invalid argument"
            : error == kInvalidDevice  ? "invalid device ordinal"
            : error == kNoBinaryForGpu ? "no kernel image is available"
            : error == kInvalidHandle  ? "invalid resource handle"
            : error == kNotFound       ? "named symbol not found"
                                       : nullptr;
    return *text ? kOk : kInvalidValue;
}

// A device's handle is not its ordinal, so that taking one for the other shows.
int cuDeviceGet(int* device, int ordinal) {
    if (!initialized) return kNotInitialized;
    return ordinal < 0 || ordinal > 2 ? kInvalidDevice : (*device = 50 + ordinal, kOk);
}

int cuDevicePrimaryCtxRetain(Card** context, int device) {
    if (device < 50 || device > 52) return kInvalidDevice;
    *context = cards + device - 50;
    return (*context)->retained = true, kOk;
}

int cuCtxGetCurrent(Card** context) { return *context = contexts[depth], kOk; }

int cuCtxPushCurrent(Card* context) {
    if (context < cards || context > cards + 2 || !context->retained || depth == 7) return kInvalidContext;
    return contexts[++depth] = context, kOk;
}

int cuCtxPopCurrent(Card** context) { return depth ? (*context = contexts[depth--], kOk) : kInvalidContext; }

int cuModuleLoadData(Module** module, const char* bytes) {
    if (!depth) return kInvalidContext;
    for (const Image* image = images; image < images + image_count; ++image) {
        size_t same = 0;
        while (same < image->size && bytes[same] == image->bytes[same]) ++same;
        if (same < image->size) continue;
        if (!is_cubin(bytes) && bytes[same - 1]) return kInvalidImage;  // PTX ends in a zero.
        if (!runs_on(bytes, *contexts[depth])) return kNoBinaryForGpu;
        ptx_loads += !is_cubin(bytes);
        return *module = new Module{contexts[depth], *image}, kOk;
    }
    return kInvalidImage;
}

int cuModuleGetFunction(Function** found, const Module* module, const char* name) {
    if (module->card != contexts[depth]) return kInvalidContext;
    char symbol[256];
    snprintf(symbol, sizeof symbol, "kernel_%s", name);
    Function function{module->card, static_cast<const shim::Kernel*>(dlsym(module->image.emulated, symbol))};
    if (!(is_cubin(module->image.bytes) ? read_cubin : read_ptx)(module->image.bytes, name, function)) return kNotFound;
    // The two compilers must have laid out the same struct.
    if (function.argument_bytes != 8 * int(strlen(function.emulated->fields))) return kInvalidImage;
    function.most_dynamic_bytes = (48 << 10) - function.static_bytes;
    return *found = new Function(function), kOk;
}

int cuFuncGetParamInfo(const Function* function, size_t index, size_t* offset, size_t* size) {
    if (driver_version < 12040) return kNotSupported;
    return index ? kInvalidValue : (*offset = 0, *size = function->argument_bytes, kOk);
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
    constexpr int kMaxDynamicSharedSizeBytes = 8;
    const bool fits = function->static_bytes + value <= function->card->most_shared_bytes;
    return attribute == kMaxDynamicSharedSizeBytes && fits ? (function->most_dynamic_bytes = value, kOk) : kInvalidValue;
}

int cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, int64_t stream, void** parameters,
                   void** extra) {
    if (!depth) return kInvalidContext;
    const int card = contexts[depth] - cards;
    if (function->card != contexts[depth] || (stream && stream / 1000 != card + 1)) return kInvalidHandle;
    if (grid_x >> 31 || grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || !parameters || extra ||
        int(block_x) > function->most_threads || int(shared_bytes) > function->most_dynamic_bytes) {
        return kInvalidValue;
    }
    last_card = card, last_stream = stream, last_shared_bytes = shared_bytes;
    alignas(8) char arguments[4096];
    memcpy(arguments, parameters[0], function->argument_bytes);
    return shim_launch(function->emulated, grid_x, block_x, shared_bytes, arguments);
}

// The bindings ask for every function by this one.
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t, int*) {
    if (version > driver_version) return kInvalidValue;
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    return kOk;
}
}
