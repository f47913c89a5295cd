// The recurrent kernels of WKV6 or WKV7, as VERSION says, for sequences of ELEMENT. wkv_recurrent.py launches them.
#include "key_gradients.h"
#include "sweep.h"

KERNEL(kSweepThreads) summarize_forward(const Walk p) { summarize_span<ELEMENT, VERSION, false>(p); }
KERNEL(kSweepThreads) summarize_backward(const Walk p) { summarize_span<ELEMENT, VERSION, true>(p); }
KERNEL(kHead) link_spans(const Links p) { link_rows(p); }
KERNEL(kSweepThreads) sweep_forward(const Sweep p) { sweep_span<ELEMENT, VERSION, false>(p); }
KERNEL(kSweepThreads) sweep_backward(const Sweep p) { sweep_span<ELEMENT, VERSION, true>(p); }
KERNEL(kHead) key_gradients(const Replay p) { replay_chunk<ELEMENT, VERSION>(p); }
