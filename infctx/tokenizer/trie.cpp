// Greedy longest-match encoding of bytes, which is how the World tokenizer works.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string_view>
#include <thread>
#include <vector>

namespace {

constexpr int64_t BYTES_PER_THREAD = 1 << 16;  // Less is done sooner than a thread starts.
constexpr uint32_t FREE = 256;                 // The label of a slot that no node has taken.

// A double array: the child of a node for a byte is the slot at base + byte, if that slot carries the byte as its label.
// No two nodes share a base, so the label is proof enough, and a slot is small enough for the trie to stay in cache.
struct Slot {
    Slot() : base(0), label(FREE), token(0) {}
    uint32_t base;  // No slot is ever placed from base 0, so it serves every leaf.
    uint32_t label : 9;
    uint32_t token : 23;  // 0 if no token ends here.
};

class Builder {
public:
    // Piece i has the id i + 1. An empty piece ends at the root, whose token is never read.
    Builder(const char* bytes, const int64_t* offsets, int64_t count) : order_(count) {
        for (int64_t i = 0; i < count; ++i) pieces_.emplace_back(bytes + offsets[i], offsets[i + 1] - offsets[i]);
        std::iota(order_.begin(), order_.end(), 0);
        std::stable_sort(order_.begin(), order_.end(), [&](int a, int b) { return pieces_[a] < pieces_[b]; });
        slots.resize(1);
        fill(0, 0, order_.size(), 0);
    }

    std::vector<Slot> slots;  // The root is slot 0.

private:
    // The pieces order_[first:last] are those that start with the `depth` bytes that lead to `node`.
    void fill(size_t node, size_t first, size_t last, size_t depth) {
        for (; first < last && pieces_[order_[first]].size() == depth; ++first) slots[node].token = order_[first] + 1;
        if (first == last) return;
        const auto byte_of = [&](size_t i) { return static_cast<uint8_t>(pieces_[order_[i]][depth]); };
        std::vector<uint8_t> labels;
        for (size_t i = first; i < last; ++i)
            if (labels.empty() || labels.back() != byte_of(i)) labels.push_back(byte_of(i));
        const size_t base = place(labels);
        slots[node].base = base;
        for (const uint8_t label : labels) {
            const size_t start = first;
            while (first < last && byte_of(first) == label) ++first;
            fill(base + label, start, first, depth + 1);
        }
    }

    // Only the newest bases are tried, which leaves a few holes but keeps the time linear.
    size_t place(const std::vector<uint8_t>& labels) {
        for (size_t base = std::max<size_t>(highest_base_, 33) - 32;; ++base) {
            if (slots.size() < base + 256) slots.resize(base + 256), is_taken_.resize(base + 256);
            const auto is_free = [&](uint8_t label) { return slots[base + label].label == FREE; };
            if (is_taken_[base] || !std::all_of(labels.begin(), labels.end(), is_free)) continue;
            is_taken_[base] = true;
            highest_base_ = std::max(highest_base_, base);
            for (const uint8_t label : labels) slots[base + label].label = label;
            return base;
        }
    }

    std::vector<std::string_view> pieces_;
    std::vector<int> order_;
    std::vector<char> is_taken_;
    size_t highest_base_ = 0;
};

// Every byte of the text is a token by itself, so each round moves on. Returns the number of tokens.
int64_t encode(const Slot* slots, const uint8_t* text, const uint8_t* end, int32_t* tokens) {
    int32_t* next = tokens;
    while (text < end) {
        Slot slot = slots[slots[0].base + *text++];
        int32_t token = slot.token;
        for (const uint8_t* at = text; at < end;) {
            slot = slots[slot.base + *at];
            if (slot.label != *at++) break;
            token = slot.token ? slot.token : token;
            text = slot.token ? at : text;
        }
        *next++ = token;
    }
    return next - tokens;
}

}  // namespace

// Writes the trie to `slots` if it has at most `room` slots of 8 bytes. Returns how many it has.
extern "C" int64_t trie_build(const char* bytes, const int64_t* offsets, int64_t count, Slot* slots, int64_t room) {
    static_assert(sizeof(Slot) == 8);
    const Builder builder(bytes, offsets, count);
    const int64_t size = builder.slots.size();
    if (size <= room) std::copy(builder.slots.begin(), builder.slots.end(), slots);
    return size;
}

// Text i is bytes[offsets[i]:offsets[i + 1]], and its ids become tokens[bounds[i]:bounds[i + 1]].
// `tokens` has room for one id per byte.
extern "C" void trie_encode(const Slot* slots, const uint8_t* bytes, const int64_t* offsets, int64_t count,
                            int32_t* tokens, int64_t* bounds, int64_t threads) {
    // Short texts are taken many at a time, so that threads seldom write next to each other.
    const int64_t stride = std::max<int64_t>(1, count / 64);
    std::atomic<int64_t> taken{0};
    const auto work = [&] {
        for (int64_t first; (first = taken.fetch_add(stride)) < count;)
            for (int64_t i = first; i < std::min(first + stride, count); ++i)
                bounds[i + 1] = encode(slots, bytes + offsets[i], bytes + offsets[i + 1], tokens + offsets[i]);
    };
    std::vector<std::thread> others;
    try {
        for (int64_t n = std::min({threads, count, offsets[count] / BYTES_PER_THREAD}); n > 1; --n)
            others.emplace_back(work);
    } catch (const std::exception&) {  // At the system's limit on threads, those that started do the work.
    }
    work();
    for (std::thread& other : others) other.join();

    bounds[0] = 0;
    for (int64_t i = 0; i < count; ++i) {
        std::memmove(tokens + bounds[i], tokens + offsets[i], bounds[i + 1] * sizeof(int32_t));
        bounds[i + 1] += bounds[i];
    }
}
